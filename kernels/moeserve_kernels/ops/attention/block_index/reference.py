"""The queries and keys of block-sparse attention's indexer, in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.rotary.reference import CacheWriter, CacheWriterSpec
from moeserve_kernels.ops.residual.causal_conv import convolve, ring_size
from moeserve_kernels.ops.residual.norm.reference import rms_norm


@dataclass(frozen=True)
class BlockIndexSpec:
    heads: int
    block: int  # tokens
    query_norm: Tensor  # [dim] float32
    keys: (
        CacheWriterSpec  # with an RMSNorm, and RoPE from the first channel on. Queries share both's settings
    )
    drafts: int = 0

    @property
    def dim(self) -> int:
        return len(self.query_norm)

    @property
    def ring_shape(self) -> tuple[int, int]:
        return ring_size(self.block, self.drafts), self.dim


class BlockIndexInputs(Kernel[BlockIndexSpec]):
    def __init__(self, spec: BlockIndexSpec, target: Target) -> None:
        super().__init__(spec, target)
        assert spec.keys.rope is not None
        self.spec, self.rope = spec, spec.keys.rope

    def __call__(
        self, projected: Tensor, rings: Tensor, pages: Tensor, batch: PagedBatch, runs: Runs
    ) -> Tensor:
        """Cache the key of each block that closes, which is the mean of its tokens', and give the queries.

        `projected` is [tokens, (heads + 1) * dim], with the key last. `rings` is float32
        [slots, *ring_shape], and keeps the keys of open blocks.
        """
        spec, offsets = self.spec, batch.positions % self.spec.block
        queries, keys = projected.split((spec.heads * spec.dim, spec.dim), dim=1)
        means = convolve(keys, rings.new_full((spec.block, spec.dim), 1 / spec.block), rings, runs)
        rows = torch.where(
            (runs.slots != 0) & (offsets == spec.block - 1), batch.cache_rows // spec.block, -1
        )
        CacheWriter(spec.keys, self.target)(means, pages, rows, batch.rope_positions - offsets)
        normed = rms_norm(queries.unflatten(1, (spec.heads, -1)), spec.query_norm, spec.keys.eps)
        return self.rope.rotate(normed, batch.rope_positions).flatten(1).to(projected.dtype)
