"""Where a plan's tokens go on the token axis: the decodes, their padding, the chunks, and theirs."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.sizes import DECODES, MIXED_TOKENS, GraphKey
from moeserve.engine.runner.transfer import ints, upload
from moeserve.scheduler.plan import NULL_SLOT, Chunk, StepPlan
from moeserve_kernels.formats.paging import Chunks, padded_context

# A graph with chunks always has this many: the real ones, one of padding, and then empty ones.
GRAPH_CHUNKS = 16


@dataclass(frozen=True)
class Prefill:
    """What a step with chunks needs, beyond the state on the device."""

    chunks: Chunks
    tokens: Tensor  # [the chunks' tokens, 2]: a slot and a position
    real_decodes: int
    sampling_slots: Tensor  # the real decodes, then the chunks that sample
    sampled_tokens: Tensor  # those on the token axis whose logits are needed


@dataclass(frozen=True)
class Layout:
    decodes: int  # padding included
    width: int  # tokens for each decode
    max_rank_tokens: int
    fixed_shapes: bool  # every rank that shares experts has as many tokens
    prefill: Prefill | None = None
    size: GraphKey | None = None  # of the graph that it was padded for

    @property
    def sampled_decodes(self) -> int:
        return self.prefill.real_decodes if self.prefill else self.decodes


class Layouts:
    """Pads a step to the nearest size that has a graph, if there is one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: dict[bool, list[GraphKey]] = {False: [], True: []}  # by whether they have chunks
        # Graphs find their chunks here. A token or a sequence needs at most four words.
        room = 16 * (MIXED_TOKENS[-1] + DECODES[-1] + 2 * GRAPH_CHUNKS)
        self._fixed_place = torch.empty(room, dtype=torch.uint8, device=device)

    def offer(self, sizes: Iterable[GraphKey]) -> None:
        for size in sorted(sizes):
            self._sizes[size.chunk_tokens > 0].append(size)

    def for_step(self, plan: StepPlan, shape: StepShape) -> Layout:
        width = 1 + shape.num_drafts
        if shape.decode_only and not plan.chunks:
            decodes = max(shape.max_tokens // width, 1)
            size = self._nearest(GraphKey(decodes, width))
            return self.padded(plan, size, width) if size else Layout(decodes, width, decodes * width, True)
        decodes = len(plan.decode_slots)
        wanted = GraphKey(decodes, width if decodes else 1, plan.num_tokens - decodes * width)
        if 0 < len(plan.chunks) < GRAPH_CHUNKS and (size := self._nearest(wanted)):
            return self.padded(plan, size, width)
        prefill = self._prefill(plan, plan.chunks, decodes * width) if plan.chunks else None
        # No kernel ever sees an empty batch: an idle rank runs one decode of padding.
        return Layout(
            decodes if plan.num_tokens else 1, width, max(shape.max_tokens, width), shape.decode_only, prefill
        )

    def padded(self, plan: StepPlan, size: GraphKey, width: int) -> Layout:
        prefill = None
        if size.chunk_tokens:
            spare = size.chunk_tokens - sum(chunk.length for chunk in plan.chunks)
            lengths = [spare] + [0] * (GRAPH_CHUNKS - len(plan.chunks) - 1)
            chunks = plan.chunks + [Chunk(NULL_SLOT, 0, length, samples=False) for length in lengths]
            prefill = self._prefill(plan, chunks, size.decodes * width, self._fixed_place)
        return Layout(size.decodes, width, size.tokens, True, prefill, size)

    def _nearest(self, wanted: GraphKey) -> GraphKey | None:
        for size in self._sizes[wanted.chunk_tokens > 0]:
            fits = size.decodes >= wanted.decodes and size.chunk_tokens >= wanted.chunk_tokens
            if fits and size.width == wanted.width and bool(size.decodes) == bool(wanted.decodes):
                return size
        return None

    def _prefill(
        self, plan: StepPlan, chunks: list[Chunk], first_token: int, into: Tensor | None = None
    ) -> Prefill:
        slots = tuple(chunk.slot for chunk in chunks)
        lengths = tuple(chunk.start + chunk.length for chunk in chunks)
        starts = tuple(accumulate((chunk.length for chunk in chunks), initial=first_token))

        shifts = [(slot, length - end) for slot, length, end in zip(slots, lengths, starts[1:], strict=True)]
        tokens = np.repeat(np.array(shifts, np.int32), np.diff(starts), axis=0)
        tokens[:, 1] += np.arange(first_token, starts[-1], dtype=np.int32)
        decodes = len(plan.decode_slots)
        ends = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.samples]
        sampled = [*range(decodes * (1 + plan.num_drafts)), *ends] or [0]  # a row of padding, if none samples

        # What a graph reads comes first, so that its place does not depend on the rest.
        arrays = (
            ints(slots),
            ints(lengths),
            ints(starts),
            tokens,
            ints(plan.sampling_slots or [NULL_SLOT]),
            ints(sampled),
        )
        contexts = max(lengths), sum(map(padded_context, lengths))
        sent = upload(self._device, *arrays, into=into)
        return Prefill(
            Chunks(sent[0], sent[1], sent[2], range(first_token, starts[-1]), *contexts),
            sent[3],
            decodes,
            sent[4],
            sent[5],
        )
