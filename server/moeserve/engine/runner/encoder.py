"""Runs the vision tower as the plan says, and keeps each image's embeddings."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeserve.engine.runner import graphs
from moeserve.ipc.images import Image
from moeserve.models.vision.tower import Tower
from moeserve.scheduler.plan import Encode
from moeserve_kernels.ops.attention.vision import Patches

# With at most this many patches, a block takes longer to launch than to run.
GRAPH_PATCHES = 512, 1024
SLICE_MULTIPLE = 8  # as the attention needs


@dataclass
class _Partway:
    x: Tensor  # the pixels' bytes, and once those have all arrived, the tower's activations
    patches: Patches | None = None  # while only some slices have passed a block


class _BlockGraphs:
    """Each block on padded rows, as a graph on either side of its attention, which sees only real ones."""

    def __init__(self, tower: Tower, rows: int, pool: Any) -> None:
        self._blocks, weight = tower.blocks, tower.blocks[0].attention.out.weight
        self._x, self._attended, self._qkv = (weight.new_zeros(rows, n * len(weight)) for n in (1, 1, 3))
        work = [
            (partial(block.begin, self._x, self._qkv), partial(block.finish, self._x, self._attended))
            for block in tower.blocks
        ]
        for half in work[0]:  # libraries set up each stream when first used, which a capture forbids
            half()
        self._graphs = [(graphs.Graph(begin, pool), graphs.Graph(finish, pool)) for begin, finish in work]
        for begin, finish in self._graphs:
            begin(), finish()  # the first launch also uploads it

    def run(self, x: Tensor, phases: Tensor, blocks: range) -> None:
        self._x[: len(x)] = x
        for index in blocks:
            attend, (begin, finish) = self._blocks[index].attention.attend, self._graphs[index]
            attend(attend.rotate(begin(), phases), range(len(x)), self._attended)
            finish()
        x.copy_(self._x[: len(x)])


class ImageEncoder:
    def __init__(self, tower: Tower, device: torch.device) -> None:
        self.tower, self._device = tower, device
        self.embeddings: dict[bytes, Tensor] = {}  # by key
        self._partway: dict[bytes, _Partway] = {}
        self._graphs: dict[int, _BlockGraphs] = {}  # by their rows

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        with graphs.capturing() as pool:
            for rows in reversed(GRAPH_PATCHES):
                self._graphs[rows] = _BlockGraphs(self.tower, rows, pool)

    def advance(self, encode: Encode) -> None:
        image, tower, slices = encode.image, self.tower, encode.image.slices
        for key in encode.evicts:
            self.forget(key)
        if not encode.first_part:
            self._partway[image.key] = _Partway(
                torch.empty(image.size_bytes, dtype=torch.uint8, device=self._device)
            )
        state = self._partway[image.key]
        if encode.first_part < slices:
            self._upload(image, range(encode.first_part, min(encode.end_part, slices)), state.x)
            if encode.end_part >= slices:
                state.x = tower.embed(state.x.view(image.height, image.width, 3)).contiguous()
        if parts := range(max(encode.first_part - slices, 0), encode.end_part - slices):
            self._run_blocks(state, parts, slices)
        if parts.stop == len(tower.blocks) * slices:
            self.embeddings[image.key] = tower.project(self._partway.pop(image.key).x)

    def forget(self, key: bytes) -> None:
        self.embeddings.pop(key, None)
        self._partway.pop(key, None)

    def _upload(self, image: Image, slices: range, target: Tensor) -> None:
        """One at a time, since pinning a large buffer is slow and small ones are reused."""
        assert image.pixels is not None
        skipped = image.bytes_before(slices.start)
        for index in slices:
            start, end = image.bytes_before(index), image.bytes_before(index + 1)
            staging = torch.empty(end - start, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            staging.numpy()[:] = image.pixels[start - skipped : end - skipped]
            target[start:end].copy_(staging, non_blocking=True)

    def _run_blocks(self, state: _Partway, parts: range, slices: int) -> None:
        """`parts` counts each block's slices, from the first block on."""
        x, phases = state.x.flatten(0, 1), self.tower.phases(state.x)
        if slices == 1 and (padded := [rows for rows in self._graphs if rows >= len(x)]):
            self._graphs[min(padded)].run(x, phases, parts)
            return
        height = -(-len(x) // (slices * SLICE_MULTIPLE)) * SLICE_MULTIPLE
        for part in parts:
            block, start = self.tower.blocks[part // slices], part % slices * height
            attend, own = block.attention.attend, x[start : start + height]
            patches, attended = state.patches or attend.rotate(block.begin(x), phases), torch.empty_like(own)
            attend(patches, range(start, start + len(own)), attended)
            block.finish(own, attended)
            state.patches = patches if (part + 1) % slices else None
