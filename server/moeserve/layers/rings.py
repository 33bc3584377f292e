"""Snapshots of slot pools that hold each sequence's latest rows just as they came."""

import torch
from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.ops.attention.rotary import CACHE_WRITER, CacheWriterSpec


class RingSnapshots:
    def __init__(self, build: Builder, pool: SlotPool, parts: int = 1) -> None:
        """`pool` is [rows, channels], by position. One warp writes each of a row's `parts`."""
        (self.size, channels), self.name, self.parts = pool.shape, pool.name, parts
        spec = CacheWriterSpec(plain_format(pool.dtype, channels // parts), self.size * parts)
        self.write = build.kernel(CACHE_WRITER, spec)

    def __call__(self, x: Tensor, batch: Batch) -> None:
        """`x` has the step's rows."""
        if (rows := batch.snapshot_rows(self.size)) is None:
            return
        if (parts := self.parts) > 1:
            x = x.view(len(x) * parts, -1)
            rows = (
                rows[:, None] * parts + torch.arange(parts, dtype=rows.dtype, device=rows.device)
            ).flatten()
        self.write(x, batch.snapshots[self.name].flatten(1).view(torch.uint8), rows)
