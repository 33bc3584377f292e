"""Turns each group of tokens into one entry."""

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.linear import linear
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.attention.compressor import COMPRESS, CompressSpec


class Compressor:
    def __init__(
        self,
        build: Builder,
        hidden_size: int,
        dim: int,
        ratio: int,
        overlap: bool = False,
        biased: bool = False,
    ) -> None:
        width = dim * (1 + overlap)
        values, gates = build.weight("wkv", width, hidden_size), build.weight("wgate", width, hidden_size)
        self.project = linear(build, values, gates, float32_output=True)
        bias = build.tensor("ape", ratio, width) if biased else None
        spec = CompressSpec(ratio, dim, overlap, build.max_drafts, bias)
        self.pool = build.kernel(COMPRESS, spec)
        self.rings = build.declare(SlotPool(build.name("open_groups"), spec.ring_shape, torch.float32))

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """[tokens, dim], before any norm. Only the rows of tokens that close a group mean anything."""
        return self.pool(self.project(x), batch.caches[self.rings], batch.runs)
