"""Turns each group of tokens into one entry."""

import torch
from torch import Tensor

from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.linear import linear
from moeserve.layers.window import Step
from moeserve_kernels.compressor import POOL, PoolSpec
from moeserve_kernels.rows import Rows


class Compressor:
    def __init__(
        self, build: Builder, channels: int, dim: int, ratio: int, overlap: bool = False, biased: bool = False
    ) -> None:
        width = dim * (1 + overlap)
        values, gates = build.weight("wkv", width, channels), build.weight("wgate", width, channels)
        self.project = linear(build, values, gates, float32_output=True)
        bias = build.tensor("ape", ratio, width) if biased else None
        spec = PoolSpec(ratio, dim, overlap, build.max_drafts, bias)
        self.pool = build.kernel(POOL, spec)
        self.rings = build.declare(SlotPool(build.name("open_groups"), spec.ring_shape, torch.float32))

    def __call__(self, x: Rows, step: Step) -> Tensor:
        """[tokens, dim], before any norm. Only the rows of tokens that close a group mean anything."""
        return self.pool(self.project(x), step.batch.caches[self.rings], step.runs)
