"""Turns each group of tokens into one entry."""

import torch
from torch import Tensor

from moeserve.layers.attention.indexer import EntryPool
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.rings import RingSnapshots
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.attention.compressor import COMPRESS, CompressSpec


def compressor_weights(build: Builder, hidden_size: int, dim: int, overlap: bool = False) -> list[Weight]:
    """The projections of values and gates. A compressor takes their float32 outputs side by side."""
    return [build.weight(name, dim * (1 + overlap), hidden_size) for name in ("wkv", "wgate")]


class Compressor:
    """If it `writes`, its entries go straight into their pool. Otherwise the caller gets them."""

    def __init__(
        self,
        build: Builder,
        entries: EntryPool,
        overlap: bool = False,
        biased: bool = False,
        writes: bool = False,
    ) -> None:
        self.entries, ratio, dim = entries, entries.ratio, entries.shape.dim
        bias = build.tensor("ape", ratio, dim * (1 + overlap)) if biased else None
        spec = CompressSpec(
            ratio, dim, overlap, build.max_drafts, bias, entries.writer_spec if writes else None
        )
        self.pool = build.kernel(COMPRESS, spec)
        pool = SlotPool(build.name("open_groups"), spec.ring_shape, torch.float32)
        self.rings = build.declare(pool)
        # No group is open at a page's edge, so snapshots need only one that overlaps the next.
        self._snapshots = RingSnapshots(build, pool) if overlap else None
        self.input_width = 2 * spec.width

    def __call__(self, projected: Tensor, batch: Batch) -> Tensor:
        """[tokens, dim], before any norm. Only the rows of tokens that close a group mean anything."""
        self._save(projected, batch)
        return self.pool(projected, batch.caches[self.rings], self.entries.plan(batch))

    def write(self, projected: Tensor, batch: Batch) -> None:
        self._save(projected, batch)
        pages = self.entries.cache(batch).pages
        self.pool.write(projected, batch.caches[self.rings], self.entries.plan(batch), pages)

    def _save(self, projected: Tensor, batch: Batch) -> None:
        if self._snapshots:
            self._snapshots(projected, batch)
