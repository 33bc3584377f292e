"""The two layers that span the vocabulary: the embedding and the output head."""

import copy
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from moeserve.layers.builder import Builder
from moeserve.layers.linear import linear
from moeserve.parallel.mesh import Group
from moeserve_kernels.formats.quantize import quantize_fp8
from moeserve_kernels.formats.weights import DenseWeight, Weight

SCALE_BLOCK = 128
QUANTIZED_ROWS = 32 * SCALE_BLOCK  # quantised at a time, since little GPU memory is free by then


class Embedding:
    def __init__(self, build: Builder, vocab_size: int, hidden_size: int, scale: float = 1.0) -> None:
        self._scale = scale
        self.table = build.tensor("weight", vocab_size, hidden_size, dtype=build.target.dtype)

    def __call__(self, token_ids: Tensor) -> Tensor:
        rows = embedding(token_ids, self.table)
        return rows if self._scale == 1 else rows * self._scale


class OutputHead:
    """Each tensor-parallel rank scores a part of the vocabulary, and all get the whole."""

    def __init__(self, build: Builder, name: str, embed: Embedding, tied: bool) -> None:
        self._name, self._table, self._tied, self._vocab_size = name, embed.table, tied, len(embed.table)
        self._group = build.meshes.tensor
        self._part = -(-self._vocab_size // (self._group.size * SCALE_BLOCK)) * SCALE_BLOCK
        if self._part * (self._group.size - 1) >= self._vocab_size:  # too small to give every rank a block
            self._group, self._part = Group(), self._vocab_size
        first = self._group.rank * self._part
        self._rows = slice(first, min(first + self._part, self._vocab_size))
        if tied:
            build.source.skip(build.name(f"{name}.weight"))
        weight = self._weight(build)
        self._dense = isinstance(weight, DenseWeight)
        self._project = linear(build, weight, float32_output=True)

    def for_drafts(self, build: Builder) -> Self:
        """Each draft reads the whole head and need not be exact, so a GPU gets a copy in FP8."""
        target = build.target
        if not (self._dense and target.quantize_activations) or target.device.type == "cpu":
            return self
        dense = self._weight(build)
        assert isinstance(dense, DenseWeight)
        rough = copy.copy(self)
        parts = map(quantize_fp8, dense.values.split(QUANTIZED_ROWS))
        rough._project = linear(build, *parts, float32_output=True)
        return rough

    def _weight(self, build: Builder) -> Weight:
        if self._tied:
            return DenseWeight(self._table[self._rows])
        return build.weight(self._name, self._vocab_size, self._table.shape[1], self._rows)

    def __call__(self, hidden: Tensor) -> Tensor:
        scores = self._project(hidden)
        if self._group.size == 1:
            return scores
        if short := self._part - scores.shape[1]:
            scores = pad(scores, (0, short))
        *parts, last = self._group.all_gather(scores)
        return torch.cat((*parts, last[:, : self._vocab_size - len(parts) * self._part]), dim=1)
