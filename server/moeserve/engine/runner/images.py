"""Runs the vision tower as the plan says, and puts images into the steps that reach them.

A step is special only if it holds an image's tokens, or the tower's `look_back` tokens after them. Such a
step runs eagerly. Any other needs only its slots' RoPE shifts, which stay on the device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.batch import Layout
from moeserve.engine.runner.transfer import ints, upload
from moeserve.ipc.images import Image
from moeserve.layers.batch import Batch
from moeserve.models.vision.mrope import MRope
from moeserve.models.vision.tower import Tower
from moeserve.scheduler.plan import Capacity, Encode, StepPlan


class StepImages(NamedTuple):
    rows: list[tuple[int, Tensor]]  # embeddings, each with its place on the token axis
    spans: Tensor  # as `Batch.image_spans`

    def insert(self, embedded: Tensor, batch: Batch) -> Batch:
        for first, rows in self.rows:
            embedded[first : first + len(rows)] = rows
        tail = batch.tail and batch.tail._replace(batch=replace(batch.tail.batch, image_spans=self.spans))
        return replace(batch, image_spans=self.spans, tail=tail)


class _Run(NamedTuple):
    """The tokens that a sequence with images may compute in this step."""

    slot: int
    tokens: range
    first: int | None  # on the token axis; None for a decode
    near: list[Image]  # those that these tokens hold, or look back at


class ImageRunner:
    def __init__(self, tower: Tower, capacity: Capacity, rope_shifts: Tensor) -> None:
        self._tower, self._rope_shifts, self._device = tower, rope_shifts, rope_shifts.device
        self._max_drafts = capacity.max_drafts
        # By key: an image's embeddings, or its activations while it is partway through the tower.
        self._encoded: dict[bytes, Tensor] = {}
        self._unpassed: dict[int, list[Image]] = {}  # by slot, until its last image is out of sight
        if tower.mrope:
            margins = tower.look_back + 2 * capacity.max_drafts + 1
            tower.mrope.reserve(capacity.max_step_tokens + capacity.num_slots * margins)

    def prepare(self, plan: StepPlan, layout: Layout) -> StepImages | None:
        for encode in plan.encodes:
            self._encode(encode)
        for admission in plan.admissions:
            self._unpassed.pop(admission.slot, None)
            if admission.images:
                self._unpassed[admission.slot] = admission.images
        if not self._unpassed or not (runs := list(self._runs(plan, layout))):
            return None
        if self._tower.mrope:
            self._shift_rope(self._tower.mrope, runs)
        for run in runs:
            if not run.near and self._unpassed[run.slot][-1].end <= run.tokens.start:
                del self._unpassed[run.slot]
        spans = [(run.slot, image.start, image.end) for run in runs for image in run.near]
        if not spans:
            return None
        rows = [each for run in runs for each in self._rows(run)]
        return StepImages(rows, *upload(self._device, np.array(spans, np.int32)))

    def _encode(self, encode: Encode) -> None:
        tower, image = self._tower, encode.image
        for key in encode.evicts:
            del self._encoded[key]
        x = self._encoded.pop(image.key) if encode.first_block else tower.embed(self._pixels(image))
        x = tower.run(x, range(encode.first_block, encode.end_block))
        self._encoded[image.key] = tower.project(x) if encode.end_block == len(tower.blocks) else x

    def _pixels(self, image: Image) -> Tensor:
        assert image.pixels is not None
        shape = image.height, image.width, 3
        staging = torch.empty(shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        staging.numpy()[:] = np.frombuffer(image.pixels, np.uint8).reshape(shape)
        return staging.to(self._device, non_blocking=True)

    def _runs(self, plan: StepPlan, layout: Layout) -> Iterator[_Run]:
        def run(slot: int, start: int, end: int, first: int | None) -> _Run:
            behind = start - self._tower.look_back
            near = [image for image in self._unpassed[slot] if image.start < end and behind < image.end]
            return _Run(slot, range(start, end), first, near)

        for slot, length in zip(plan.decode_slots, plan.decode_lengths, strict=True):
            if slot in self._unpassed:  # the length assumes that the step in flight accepts every draft
                yield run(slot, max(length - layout.query_len - self._max_drafts, 0), length, None)
        first = layout.decodes * layout.query_len
        for chunk in plan.chunks:
            if chunk.slot in self._unpassed:
                yield run(chunk.slot, chunk.start, chunk.start + chunk.length, first)
            first += chunk.length

    def _rows(self, run: _Run) -> Iterator[tuple[int, Tensor]]:
        for image in run.near:
            start, end = max(image.start, run.tokens.start), min(image.end, run.tokens.stop)
            if run.first is not None and start < end:
                rows = self._encoded[image.key][start - image.start : end - image.start]
                yield run.first + start - run.tokens.start, rows

    def _shift_rope(self, mrope: MRope, runs: Sequence[_Run]) -> None:
        """Set each slot's RoPE shift. Near an image it points at spare table rows, written for this step."""
        shifts, positions, row = [], [np.empty((0, 3), np.int64)], mrope.first_spare_row
        for run in runs:
            images = self._unpassed[run.slot]
            if not run.near:
                shifts.append(mrope.shift(images, run.tokens.start))
                continue
            start = max(run.tokens.start - self._tower.look_back, 0)
            tokens = range(start, min(run.tokens.stop + self._max_drafts, mrope.first_spare_row))
            shifts.append(row - start)
            positions.append(mrope.positions(images, tokens))
            row += len(tokens)
        slots = np.array([run.slot for run in runs], np.int64)
        sent = upload(self._device, slots, ints(shifts), np.concatenate(positions))
        self._rope_shifts.index_copy_(0, sent[0], sent[1])
        if row > mrope.first_spare_row:
            mrope.write(sent[2])
