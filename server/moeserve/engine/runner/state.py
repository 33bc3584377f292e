"""What the device keeps between steps: each slot's tables, and the model's caches.

The host sends only changes, and never reads any of it back.
"""

import math
from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.transfer import ALIGNMENT, aligned_starts, ints, upload, zeros
from moeserve.layers.caches import PagedPool, Pool, entry_bytes
from moeserve.scheduler.plan import NULL_SLOT, Admission, Capacity, Chunk, StepPlan
from moeserve_kernels.ops.step.batching import SlotTables
from moeserve_kernels.ops.step.sampling import KNOB_WORDS, SamplingRow

# A graph with chunks always has this many: the real ones, one of padding, and then empty ones.
GRAPH_CHUNKS = 16
# Below this a temperature is greedy. The other bounds keep every product within float32.
COLDEST = 1e-5
EXTREME = 1e6

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def sampling_row(admission: Admission, vocab_size: int) -> SamplingRow:
    sampling = admission.sampling
    return SamplingRow(
        temperature=min(sampling.temperature, EXTREME) if sampling.temperature >= COLDEST else 0.0,
        top_p=max(sampling.top_p, 1e-30),
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=min(max(sampling.repetition_penalty, 1 / EXTREME), EXTREME),
        top_k=sampling.top_k if sampling.top_k < vocab_size else 0,
        prompt_len=admission.prompt_len,
        seed=sampling.seed,
    )


def table_pages(capacity: Capacity) -> int:
    """The width of the page table. A step may overshoot the context by its drafts, and then draft again."""
    return -(-(capacity.max_model_len + 2 * capacity.max_drafts + 1) // capacity.page_size)


class SlotState:
    """The tables share one allocation, so that a step's changes are one copy and one scatter."""

    def __init__(
        self, capacity: Capacity, pools: Sequence[Pool], vocab_size: int, device: torch.device
    ) -> None:
        self.pools = Pools(pools, capacity, device)
        slots, pages = capacity.num_slots + 1, table_pages(capacity)
        widths = pages * capacity.page_size, 1, pages, 1, KNOB_WORDS, 1
        starts = aligned_starts([slots * width for width in widths], ALIGNMENT // 4)
        self._words = zeros((starts[-1],), torch.int32, device)
        history, lengths, page_table, rope_shifts, self.knobs, decode_slots = (
            self._words[start : start + slots * width].view(slots, width)
            for start, width in zip(starts, widths, strict=False)
        )
        self.tables = SlotTables(history, lengths[:, 0], page_table, rope_shifts[:, 0])
        self.decode_slots = decode_slots[:, 0]  # those of the current step, then padding
        # The drafts that each of the step's sequences has confirmed, padding included.
        self.accepted = zeros((slots + GRAPH_CHUNKS,), torch.int32, device)
        self._vocab_size = vocab_size
        self._sent_slots: list[int] = []

    def apply(self, plan: StepPlan) -> None:
        """A step that only goes on decoding the same sequences sends nothing."""
        writes, tables = _Writes(), self.tables
        for admission in plan.admissions:
            writes.put(tables.history, admission.slot, admission.token_ids)
            writes.put(tables.lengths, admission.slot, [len(admission.token_ids)])
            writes.put(tables.rope_shifts, admission.slot, [0])
            writes.put(
                self.knobs, admission.slot, array("i", sampling_row(admission, self._vocab_size).pack())
            )
        first, stride = int(tables.page_table.storage_offset()), tables.page_table.stride(0)
        for grant in plan.grants:
            writes.put_at(first + grant.slot * stride + grant.first_index, grant.pages)
        if plan.decode_slots != self._sent_slots:
            vacated = len(self._sent_slots) - len(plan.decode_slots)
            writes.put(self.decode_slots, 0, plan.decode_slots + [NULL_SLOT] * vacated)
            self._sent_slots = list(plan.decode_slots)
        writes.send(self._words)
        self.pools.admit(plan.admissions)
        self.pools.begin_snapshots(plan.chunks)

    def ahead(self, slots: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Indexes, in the history, the `count` drafts that follow each slot's known tokens."""
        offsets = torch.arange(count, dtype=torch.int32, device=slots.device)
        return slots[:, None], self.tables.lengths[slots][:, None] + offsets


class Stack:
    """Pools whose entries are of one size share an allocation, so one gather collects all their layers."""

    def __init__(self, pools: Sequence[Pool], entries: int, device: torch.device) -> None:
        width = entry_bytes(pools[0])
        self.pools, self.entry_bytes, self._used = pools, width * len(pools), entries
        self.entries = entries + -entries % (
            ALIGNMENT // math.gcd(width, ALIGNMENT)
        )  # so each pool is aligned
        self.rows = zeros((len(pools) * self.entries, width), torch.uint8, device)
        words = self.rows.view(_WORDS[math.gcd(width, 8)])
        self.by_entry = words.unflatten(0, (len(pools), self.entries)).transpose(0, 1)  # for quick copies

    def by_pool(self) -> Iterator[tuple[Pool, Tensor]]:
        for index, pool in enumerate(self.pools):
            yield pool, self.rows[index * self.entries :][: self._used]


def _stacks(pools: Sequence[Pool], entries: int, device: torch.device) -> list[Stack]:
    widths = dict.fromkeys(map(entry_bytes, pools))
    return [Stack([pool for pool in pools if entry_bytes(pool) == each], entries, device) for each in widths]


class Pools:
    """The storage that the model declared: pages, slots, and snapshots of slots."""

    def __init__(self, declared: Sequence[Pool], capacity: Capacity, device: torch.device) -> None:
        paged = [pool for pool in declared if isinstance(pool, PagedPool)]
        slotted = [pool for pool in declared if not isinstance(pool, PagedPool)]
        self.num_pages, self._device = capacity.num_pages, device
        self.pages = _stacks(paged, 1 + capacity.num_pages, device)
        self.snapshots = _stacks(slotted, capacity.num_snapshots, device)
        self._slots = _stacks(slotted, 1 + capacity.num_slots, device)
        self.by_name, self.snapshots_by_name = _named(self.pages + self._slots), _named(self.snapshots)

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Clear each newcomer's slot, or restore it from its snapshot."""
        if not (self._slots and admissions):
            return
        if fresh := [each.slot for each in admissions if each.snapshot is None]:
            (slots,) = upload(self._device, np.array(fresh, np.int64))
            for stack in self._slots:
                stack.by_entry.index_fill_(0, slots, 0)
        for each in admissions:
            if each.snapshot is not None:
                _copy(self.snapshots, each.snapshot, self._slots, each.slot)

    def begin_snapshots(self, chunks: Sequence[Chunk]) -> None:
        """Each starts as its slot before the step. The layers then bring it up to the chunk's cut."""
        for chunk in chunks:
            if chunk.snapshot is not None:
                _copy(self._slots, chunk.slot, self.snapshots, chunk.snapshot)


def _named(stacks: list[Stack]) -> dict[str, Tensor]:
    return {
        pool.name: raw.view(pool.dtype).view(len(raw), *pool.shape)
        for stack in stacks
        for pool, raw in stack.by_pool()
    }


def _copy(sources: list[Stack], read: int, targets: list[Stack], written: int) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.by_entry[written].copy_(source.by_entry[read])


class _Writes:
    """Collects updates to the tables, to send them as one copy and one scatter."""

    def __init__(self) -> None:
        self._shifts: list[int] = []  # from a run's place among the values to its place on the device
        self._sizes: list[int] = []
        self._values: list[int] = []

    def put(self, table: Tensor, row: int, values: Sequence[int]) -> None:
        self.put_at(int(table.storage_offset()) + row * table.stride(0), values)

    def put_at(self, start: int, values: Sequence[int]) -> None:
        self._shifts.append(start - len(self._values))
        self._sizes.append(len(values))
        self._values += values

    def send(self, words: Tensor) -> None:
        if self._values:
            places = np.repeat(np.array(self._shifts, np.int64), self._sizes) + np.arange(len(self._values))
            words.scatter_(0, *upload(words.device, places, ints(self._values)))
