"""Gated attention over the blocks of tokens that an indexer chooses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.layers.attention.gated import GatedProjections
from moeserve.layers.attention.indexer import CompressedCache, RowShape
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool, SlotPool
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.attention.block_sparse import BLOCK_ATTENTION, BlockAttentionSpec
from moeserve_kernels.ops.attention.compressor import COMPRESS, CompressSpec
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import RowLists
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, ApplyRopeSpec


@dataclass(frozen=True)
class BlockIndex:
    heads: int
    dim: int
    block: int  # tokens
    top_k: int  # blocks


def _equal_weights(batch: Batch, heads: int) -> Tensor:
    return torch.ones(len(batch.positions), heads, device=batch.positions.device)


class BlockIndexer:
    """A block's key is the mean of its tokens'. Every tensor-parallel rank runs all of the heads."""

    def __init__(self, build: Builder, hidden_size: int, index: BlockIndex, rope: Rope, eps: float) -> None:
        self.dim = dim = index.dim
        weight = build.tensor(
            "index_qk_proj.weight", (index.heads + 1) * dim, hidden_size, dtype=build.target.dtype
        )
        queries, key = weight[:-dim], weight[-dim:]
        self.q_proj = linear(build, DenseWeight(queries.clone()))
        # Pooling under gates of zero takes the mean.
        self.k_proj = linear(build, DenseWeight(key), DenseWeight(torch.zeros_like(key)), float32_output=True)
        self.q_norm = rms_norm(build / "q_layernorm", dim, eps, offset=1)
        self.turn = build.kernel(APPLY_ROPE, ApplyRopeSpec(index.heads, dim, rope, 0))
        pooling = CompressSpec(index.block, dim, overlap=False, spare_rows=build.max_drafts)
        self.pool = build.kernel(COMPRESS, pooling)
        self.rings = build.declare(SlotPool(build.name("open_blocks"), pooling.ring_shape, torch.float32))
        gains = 1 + build.tensor("k_layernorm.weight", dim)
        self.keys = keys = CompressedCache(
            build, RowShape(dim, rope, 0, "index-fp8"), index.block, gains, eps
        )
        spec = IndexerSpec(
            index.heads, keys.format, keys.page_rows, index.block, index.top_k, build.max_positions
        )
        self.choose = build.kernel(INDEXER, spec)

    def __call__(self, x: Activations, batch: Batch) -> RowLists:
        means = self.pool(self.k_proj(x), batch.caches[self.rings], self.keys.plan(batch))
        self.keys.write(means, batch)
        normed = plain(self.q_norm(self.q_proj(x).view(-1, self.dim))).view(len(means), -1)
        queries, pages = plain(self.turn(normed, batch.rope_positions)), self.keys.cache(batch).pages
        weights = batch.plan(_equal_weights, self.choose.spec.heads)
        return self.choose(queries, weights, pages, batch, batch.runs.slots).lists


class BlockSparseAttention:
    def __init__(
        self, build: Builder, hidden_size: int, index: BlockIndex, projections: GatedProjections
    ) -> None:
        dense = projections.spec
        assert dense.rope is not None
        self.projections, self.input_format = projections, projections.qkvg_proj.input_format
        self.indexer = BlockIndexer(build / "indexer", hidden_size, index, dense.rope, dense.eps)
        spec = BlockAttentionSpec(dense, index.block, index.top_k, build.max_positions)
        self.attend = build.kernel(BLOCK_ATTENTION, spec)
        pool = PagedPool(
            build.name("kv"), dense.page_shape, self.attend.cache_dtype, index.block * index.top_k
        )
        self.cache = build.declare(pool)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        qkv, lists = self.projections.qkvg_proj(x), self.indexer(x, batch)
        mixed = self.attend.over(lists, batch.runs.slots, qkv, batch.caches[self.cache], batch)
        return self.projections.o_proj(mixed)
