"""Puts images into the steps that reach them.

Their embeddings wait in a fixed buffer, so such a step replays the same graph as text does. Only a decoder
that needs `Batch.image_spans` has graphs of its own for them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.batch import GraphKey, Layout
from moeserve.engine.runner.encoder import ImageEncoder
from moeserve.engine.runner.graphs import MIXED_DECODES
from moeserve.engine.runner.transfer import ints, upload
from moeserve.ipc.images import Image
from moeserve.models.vision.mrope import MRope
from moeserve.models.vision.tower import Tower
from moeserve.scheduler.plan import NULL_SLOT, Capacity, StepPlan

# A graph always has this many spans: the real ones, and then empty ones.
GRAPH_SPANS = 32


def needs_own_graph(tower: Tower, key: GraphKey) -> bool:
    """Whether steps of this size get a graph with spans. Busier ones do not, to keep start-up short."""
    return tower.needs_spans and key.chunk_tokens > 0 and key.decodes <= MIXED_DECODES[0]


class _Run(NamedTuple):
    """The tokens that a sequence with images may compute in this step."""

    slot: int
    tokens: range
    first: int | None  # on the token axis; None for a decode
    near: list[Image]  # those that these tokens hold, or look back or ahead at


class StepImages:
    def __init__(self, encoder: ImageEncoder, capacity: Capacity, rope_shifts: Tensor, table: Tensor) -> None:
        """`table` is the model's own embeddings."""
        self._encoder, self.tower = encoder, encoder.tower
        self._rope_shifts, self._device, self._max_drafts = rope_shifts, table.device, capacity.max_drafts
        self._unpassed: dict[int, list[Image]] = {}  # by slot, until its last image is out of sight
        tokens, self._look_ahead = capacity.max_padded_tokens, int(capacity.rows_look_ahead)
        shape = 1 + self._look_ahead, tokens  # each token's own row, and for a draft head the next token's
        self._embeddings = table.new_zeros(*shape, table.shape[1])
        self._is_image, self._holds_image = table.new_zeros(*shape, 1, dtype=torch.bool), False
        self.graph_spans = rope_shifts.new_zeros(GRAPH_SPANS, 3)
        if self.tower.mrope:
            margins = self.tower.look_back + 2 * capacity.max_drafts + 1
            self.tower.mrope.reserve(tokens + capacity.num_slots * margins)

    def prepare(self, plan: StepPlan, layout: Layout) -> Tensor | None:
        """Returns the step's `Batch.image_spans`, if the decoder needs any."""
        for encode in plan.encodes:
            self._encoder.advance(encode)
        for admission in plan.admissions:
            self._unpassed.pop(admission.slot, None)
            if admission.images:
                self._unpassed[admission.slot] = admission.images
        if self._holds_image:
            self._is_image.zero_()
            self._holds_image = False
        if not self._unpassed or not (runs := list(self._runs(plan, layout))):
            return None
        if self.tower.mrope:
            self._shift_rope(self.tower.mrope, runs)
        for run in runs:
            for skip in range(1 + self._look_ahead):
                self._stage(run, skip)
            if not run.near and self._unpassed[run.slot][-1].end <= run.tokens.start:
                del self._unpassed[run.slot]
        return self._spans(runs) if self.tower.needs_spans else None

    def insert(self, embedded: Tensor, layout: Layout, skip: int = 0) -> None:
        """A graph with chunks cannot know whether they will hold an image, so it always looks."""
        if layout.prefill and (layout.key or self._holds_image):
            count = len(embedded)
            torch.where(self._is_image[skip, :count], self._embeddings[skip, :count], embedded, out=embedded)

    def _runs(self, plan: StepPlan, layout: Layout) -> Iterator[_Run]:
        def run(slot: int, start: int, end: int, first: int | None) -> _Run:
            behind, ahead = start - self.tower.look_back, end + self._look_ahead
            near = [image for image in self._unpassed[slot] if image.start < ahead and behind < image.end]
            return _Run(slot, range(start, end), first, near)

        for slot, length in zip(plan.decode_slots, plan.decode_lengths, strict=True):
            if slot in self._unpassed:  # the length assumes that the step in flight accepts every draft
                yield run(slot, max(length - layout.query_len - self._max_drafts, 0), length, None)
        first = layout.decodes * layout.query_len
        for chunk in plan.chunks:
            if chunk.slot in self._unpassed:
                yield run(chunk.slot, chunk.start, chunk.start + chunk.length, first)
            first += chunk.length

    def _stage(self, run: _Run, skip: int) -> None:
        for image in run.near:
            start, end = max(image.start, run.tokens.start + skip), min(image.end, run.tokens.stop + skip)
            if run.first is not None and start < end:
                rows = self._encoder.embeddings[image.key][start - image.start : end - image.start]
                first = run.first + start - run.tokens.start - skip
                self._embeddings[skip, first : first + len(rows)] = rows
                self._is_image[skip, first : first + len(rows)] = self._holds_image = True

    def _spans(self, runs: Sequence[_Run]) -> Tensor | None:
        if not (spans := [(run.slot, image.start, image.end) for run in runs for image in run.near]):
            return None
        spans += [(NULL_SLOT, 0, 0)] * (GRAPH_SPANS - len(spans))
        (sent,) = upload(self._device, np.array(spans, np.int32))
        return self.graph_spans.copy_(sent) if len(spans) == GRAPH_SPANS else sent

    def _shift_rope(self, mrope: MRope, runs: Sequence[_Run]) -> None:
        """Set each slot's RoPE shift. Near an image it points at spare table rows, written for this step."""
        shifts, positions, row = [], [np.empty((0, 3), np.int64)], mrope.first_spare_row
        for run in runs:
            images = self._unpassed[run.slot]
            if not run.near:
                shifts.append(mrope.shift(images, run.tokens.start))
                continue
            start = max(run.tokens.start - self.tower.look_back, 0)
            tokens = range(start, min(run.tokens.stop + self._max_drafts, mrope.first_spare_row))
            shifts.append(row - start)
            positions.append(mrope.positions(images, tokens))
            row += len(tokens)
        slots = np.array([run.slot for run in runs], np.int64)
        sent = upload(self._device, slots, ints(shifts), np.concatenate(positions))
        self._rope_shifts.index_copy_(0, sent[0], sent[1])
        if row > mrope.first_spare_row:
            mrope.write(sent[2])
