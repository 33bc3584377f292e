"""From a plan to a `Batch`: which graph a step takes, and where its tokens go on the token axis.

The axis holds the decodes, their padding, the chunks, and theirs. Sampled rows follow the same order: all of
each decode's tokens, then one row for each chunk that ends its prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.interface import StepShape, Work
from moeserve.engine.runner.halves import cut_in_two, most_tokens
from moeserve.engine.runner.state import GRAPH_CHUNKS, SlotState
from moeserve.engine.runner.transfer import ints, upload
from moeserve.layers.batch import Batch, Halves, Tail
from moeserve.scheduler.plan import NULL_SLOT, Capacity, Chunk, StepPlan
from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.formats.paging import CONTEXT_TILE, Chunks, Decodes, padded_context
from moeserve_kernels.ops.step.batching import Batcher


class GraphKey(NamedTuple):
    """The size of a step that has a CUDA graph."""

    decodes: int
    query_len: int  # tokens for each decode: its newest, and its drafts
    chunk_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.decodes * self.query_len + self.chunk_tokens


@dataclass(frozen=True)
class Prefill:
    """What a step with chunks needs, beyond the state on the device."""

    chunks: Chunks
    tokens: Tensor  # [the chunks' tokens, 2]: a slot and a position
    sampling_slots: Tensor  # the decodes, then the chunks that sample, each with their padding
    sampled_tokens: Tensor  # each sampled row's place on the token axis


@dataclass(frozen=True)
class Layout:
    decodes: int  # padding included
    query_len: int
    max_rank_tokens: int
    fixed_shapes: bool  # every rank that shares experts has as many tokens
    prefill: Prefill | None = None
    key: GraphKey | None = None  # of the graph that it was padded for
    tail: "tuple[Layout, Tensor] | None" = None  # as `Tail` describes it
    halves: "tuple[Layout, Layout] | None" = None  # as `Halves` describes them

    def sequences(self, plan: StepPlan) -> Sequence[int]:
        """Where each of the plan's sampling slots is among the padded ones."""
        decodes, chunks = len(plan.decode_slots), sum(chunk.samples for chunk in plan.chunks)
        return [*range(decodes), *range(self.decodes, self.decodes + chunks)] if chunks else range(decodes)

    def rows(self, sequence: int) -> range:
        """The sampled rows of one of those."""
        first = sequence + min(sequence, self.decodes) * (self.query_len - 1)
        return range(first, first + (self.query_len if sequence < self.decodes else 1))


@dataclass(frozen=True)
class ForwardOutput:
    """A step whose forward pass has been launched."""

    layout: Layout
    batch: Batch
    hidden: Tensor
    sampling_slots: Tensor  # the sequences that yield tokens, padding included

    def sampled(self, by_token: Tensor) -> Tensor:
        prefill = self.layout.prefill
        return by_token.index_select(0, prefill.sampled_tokens) if prefill else by_token

    def row_slots(self) -> Tensor:
        """Each sampled row's sequence, or the null slot for padding and for drafts that were not made."""
        layout, slots = self.layout, self.batch.token_slots
        if not layout.prefill:
            return slots
        return torch.cat((slots[: layout.decodes * layout.query_len], self.sampling_slots[layout.decodes :]))


class BatchBuilder:
    """Pads a step to the smallest graph that holds it, if there is one."""

    def __init__(
        self,
        batcher: Batcher,
        state: SlotState,
        capacity: Capacity,
        limits: Sequence[GraphLimit],
        reach: int | None,
    ) -> None:
        """`reach` is that of the decoder's sliding layers."""
        self._reach, self._overlap_tokens = reach, capacity.overlap_tokens
        self._has_slot_state = capacity.has_slot_state
        self._batcher, self._state, self._limits = batcher, state, limits
        self._max_context, self._device = capacity.max_model_len, state.decode_slots.device
        self._no_chunk_tokens = state.decode_slots.new_empty(0, 2)
        self._keys: dict[bool, list[GraphKey]] = {False: [], True: []}  # by whether they have chunks
        # Graphs find their chunks here. A token or a chunk needs fewer than eight words.
        room = 32 * (capacity.max_step_tokens + 2 * GRAPH_CHUNKS)
        self._graph_inputs = torch.empty(room, dtype=torch.uint8, device=self._device)

    def pad_to(self, keys: Sequence[GraphKey]) -> None:
        ordered = sorted(keys, key=lambda key: (key.tokens, key))
        self._keys = {
            mixed: [key for key in ordered if bool(key.chunk_tokens) == mixed] for mixed in self._keys
        }

    def lay_out(self, plan: StepPlan, shape: StepShape) -> Layout:
        query_len = 1 + shape.num_drafts
        if shape.decode_only and not plan.chunks:
            decodes = max(shape.max_tokens // query_len, 1)
            key = self._smallest([], GraphKey(decodes, query_len))
            return self.padded(plan, key) if key else Layout(decodes, query_len, decodes * query_len, True)
        ranks = shape.work or (Work.of(plan),)
        if 0 < max(len(rank.chunks) for rank in ranks) < GRAPH_CHUNKS:
            chunk_tokens = max(rank.chunk_tokens for rank in ranks)
            wanted = GraphKey(max(rank.decodes for rank in ranks), query_len, chunk_tokens)
            if key := self._smallest(ranks, wanted):
                return self.padded(plan, key)
        layout = self._with_tail(plan, self._unpadded(plan, query_len, shape.max_tokens, shape.decode_only))
        return layout if shape.decode_only else self._with_halves(plan, layout, ranks)

    def padded(self, plan: StepPlan, key: GraphKey) -> Layout:
        prefill = self._prefill(plan, key, for_graph=True) if key.chunk_tokens else None
        return Layout(key.decodes, key.query_len, key.tokens, True, prefill, key)

    def build(
        self, layout: Layout, decode_slots: Tensor, skip: int = 0, placeholder: int | None = None
    ) -> Batch:
        """Each decode starts `skip` positions past its newest token. A `placeholder` replaces its drafts."""
        prefill, tables, query_len = layout.prefill, self._state.tables, layout.query_len
        chunk_tokens = prefill.tokens if prefill else self._no_chunk_tokens
        tail = layout.tail and Tail(self.build(layout.tail[0], decode_slots), layout.tail[1])
        halves = None
        if layout.halves:
            first, second = layout.halves
            padding = decode_slots.new_zeros(second.decodes)
            halves = Halves(self.build(first, decode_slots), self.build(second, padding))
        gathered = self._batcher.gather(tables, decode_slots, query_len, chunk_tokens, skip, placeholder)
        return Batch(
            positions=gathered.positions,
            rope_positions=gathered.rope_positions,
            cache_rows=gathered.cache_rows,
            page_table=tables.page_table,
            decodes=Decodes(decode_slots, gathered.decode_lengths, query_len) if layout.decodes else None,
            chunks=prefill.chunks if prefill else None,
            token_ids=gathered.token_ids,
            token_slots=gathered.token_slots,
            history=tables.history,
            caches=self._state.pools.by_name,
            max_rank_tokens=layout.max_rank_tokens,
            fixed_shapes=layout.fixed_shapes,
            snapshots=self._state.pools.snapshots_by_name,
            tail=tail,
            halves=halves,
        )

    def _unpadded(self, plan: StepPlan, query_len: int, max_rank_tokens: int, fixed_shapes: bool) -> Layout:
        decodes = len(plan.decode_slots)
        size = GraphKey(decodes, query_len, plan.num_tokens - decodes * query_len)
        prefill = self._prefill(plan, size) if plan.chunks else None
        # No kernel ever sees an empty batch: an idle rank runs one decode of padding.
        decodes = decodes if plan.num_tokens else 1
        return Layout(decodes, query_len, max(max_rank_tokens, query_len), fixed_shapes, prefill)

    def _with_halves(self, plan: StepPlan, layout: Layout, ranks: Sequence[Work]) -> Layout:
        """It goes by every rank's work, so all ranks cut the same steps."""
        if self._overlap_tokens is None or all(rank.chunk_tokens < self._overlap_tokens for rank in ranks):
            return layout
        plans, most = cut_in_two(plan), most_tokens(ranks, layout.query_len)
        first = self._unpadded(plans[0], layout.query_len, most[0], False)
        second = self._unpadded(plans[1], 1, most[1], False)
        if layout.tail:
            first, second = self._with_tail(plans[0], first), self._with_tail(plans[1], second)
        return replace(layout, halves=(first, second))

    def _with_tail(self, plan: StepPlan, layout: Layout) -> Layout:
        reach, chunks = self._reach, plan.chunks
        if not reach or all(c.length <= reach for c in chunks) or any(c.scores_prompt for c in chunks):
            return layout
        first = layout.decodes * layout.query_len
        ends = list(accumulate((chunk.length for chunk in chunks), initial=first))[1:]
        lengths = [min(c.length, reach + (c.length - c.cut if c.cut else 0)) for c in chunks]
        kept = [np.arange(end - length, end) for end, length in zip(ends, lengths, strict=True)]
        (tokens,) = upload(self._device, np.concatenate([np.arange(first), *kept]))
        short = [
            Chunk(c.slot, c.start + c.length - n, n, False, False, c.snapshot, c.cut and c.cut - c.length + n)
            for c, n in zip(chunks, lengths, strict=True)
        ]
        size = GraphKey(layout.decodes, layout.query_len, sum(lengths))
        prefill = self._prefill(StepPlan(decode_slots=plan.decode_slots, chunks=short), size)
        return replace(layout, tail=(replace(layout, prefill=prefill), tokens))

    def _smallest(self, ranks: Sequence[Work], wanted: GraphKey) -> GraphKey | None:
        """The first graph that holds every rank's work."""
        chunks = [[Chunk(NULL_SLOT, *span, samples=False) for span in rank.chunks] for rank in ranks]
        for key in self._keys[wanted.chunk_tokens > 0]:
            # With no decodes, a longer query only drafts further than the next step will verify.
            alike = key.query_len == wanted.query_len or not (wanted.decodes or key.decodes)
            fits = key.decodes >= wanted.decodes and key.chunk_tokens >= wanted.chunk_tokens
            contexts = (_total_context(_with_padding(own, key)) for own in chunks)
            if alike and fits and max(contexts, default=0) <= self._context_bound(key):
                return key
        return None

    def _context_bound(self, key: GraphKey) -> int:
        """The most context that this graph's chunks may have in all."""
        bounds = [
            (key.chunk_tokens + limit.cached_tokens) // CONTEXT_TILE * CONTEXT_TILE
            for limit in self._limits
            if key.chunk_tokens > limit.chunk_tokens
        ]
        return min(bounds, default=GRAPH_CHUNKS * padded_context(self._max_context))

    def _prefill(self, plan: StepPlan, size: GraphKey, for_graph: bool = False) -> Prefill:
        chunks = _with_padding(plan.chunks, size) if for_graph else plan.chunks
        first = size.decodes * size.query_len
        slots = [chunk.slot for chunk in chunks]
        lengths = [chunk.start + chunk.length for chunk in chunks]
        starts = list(accumulate((chunk.length for chunk in chunks), initial=first))
        shifts = [(slot, length - end) for slot, length, end in zip(slots, lengths, starts[1:], strict=True)]
        tokens = np.repeat(np.array(shifts, np.int32), np.diff(starts), axis=0)
        tokens[:, 1] += np.arange(first, size.tokens, dtype=np.int32)

        ends = [(chunk.slot, end - 1) for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.samples]
        rows = GRAPH_CHUNKS - 1 if for_graph else max(len(ends), not first)  # there is always at least one
        ends += [(NULL_SLOT, 0)] * (rows - len(ends))
        decode_slots = plan.decode_slots + [NULL_SLOT] * (size.decodes - len(plan.decode_slots))
        sampling_slots = ints(decode_slots + [slot for slot, _ in ends])
        sampled_tokens = ints([*range(first), *(token for _, token in ends)])

        cuts = np.array([(chunk.snapshot or 0, chunk.cut) for chunk in chunks], np.int32)
        arrays = ints(slots), ints(lengths), ints(starts), cuts, tokens, sampling_slots, sampled_tokens
        sent = upload(self._device, *arrays, into=self._graph_inputs if for_graph else None)
        axis = range(first, size.tokens)
        described = Chunks(sent[0], sent[1], sent[2], axis, max(lengths), _total_context(chunks))
        if self._has_slot_state:  # even with no snapshot to save, so that warming up runs all that saves one
            described = replace(described, cuts=sent[3])
        if for_graph:
            total = self._context_bound(size)
            described = replace(described, max_context=min(total, self._max_context), total_context=total)
        return Prefill(described, *sent[4:])


def _with_padding(chunks: list[Chunk], key: GraphKey) -> list[Chunk]:
    if not key.chunk_tokens:
        return []
    spare = key.chunk_tokens - sum(chunk.length for chunk in chunks)
    lengths = [spare] + [0] * (GRAPH_CHUNKS - len(chunks) - 1)
    return chunks + [Chunk(NULL_SLOT, 0, length, samples=False) for length in lengths]


def _total_context(chunks: Sequence[Chunk]) -> int:
    return sum(padded_context(chunk.start + chunk.length) for chunk in chunks)
