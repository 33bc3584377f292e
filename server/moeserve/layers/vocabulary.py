"""The two layers that span the vocabulary: the embedding and the output head."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from moeserve.layers.builder import Builder
from moeserve.layers.linear import linear
from moeserve.parallel.mesh import Group
from moeserve_kernels.formats.quantize import quantize_fp8, quantize_nvfp4
from moeserve_kernels.formats.weights import DenseWeight, Weight
from moeserve_kernels.ops.step.rescoring import RESCORING, RescoringSpec

SCALE_BLOCK = 128
QUANTIZED_ROWS = 32 * SCALE_BLOCK  # quantised at a time, since little GPU memory is free by then
MOST_RESCORED = 16  # rows of hidden states; with more, the copy in FP8 is faster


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
        self._dense: Tensor | None = None  # the GEMM's own weights, where drafts may use a rougher copy
        target = build.target
        if isinstance(weight, DenseWeight) and target.quantize_activations and target.device.type != "cpu":
            self._dense = weight.values.to(target.dtype).contiguous()
            weight = DenseWeight(self._dense)
        self._project: Callable[[Tensor], Tensor] = linear(build, weight, float32_output=True)

    def for_drafts(self, build: Builder) -> Self:
        """Each draft reads the whole head and need not be exact, so a GPU gets a copy in FP8."""
        if self._dense is None:
            return self
        parts = map(quantize_fp8, self._dense.split(QUANTIZED_ROWS))
        return self._with(linear(build, *parts, float32_output=True))

    def for_single_drafts(self, build: Builder) -> Self:
        """For a drafter that reads the head anew for each draft, and adds nothing to its scores.

        Hopper also gets a copy in FP4. That alone would cost acceptance, so its best tokens are scored again.
        """
        dense, in_fp8 = self._dense, self.for_drafts(build)
        if dense is None or not build.target.runs_hopper_kernels or dense.shape[1] % SCALE_BLOCK:
            return in_fp8
        in_fp4 = linear(build, *map(quantize_nvfp4, dense.split(QUANTIZED_ROWS)), float32_output=True)
        rescore = build.kernel(RESCORING, RescoringSpec(*dense.shape))
        return self._with(
            lambda x: rescore(in_fp4(x), x, dense) if len(x) <= MOST_RESCORED else in_fp8._project(x)
        )

    def _with(self, project: Callable[[Tensor], Tensor]) -> Self:
        other = copy.copy(self)
        other._project = project
        return other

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
