"""Gated attention over the blocks of tokens that an indexer chooses."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.layers.attention.gated import GatedProjections
from moeserve.layers.attention.indexer import EntryPool, RowShape
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool, SlotPool
from moeserve.layers.joint_linear import JointLinear
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.attention.block_index import BLOCK_INDEX, BlockIndexSpec
from moeserve_kernels.ops.attention.block_sparse import BLOCK_ATTENTION, BlockAttentionSpec
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import RowLists


@dataclass(frozen=True)
class BlockIndexShape:
    heads: int
    dim: int
    block: int  # tokens
    top_k: int  # blocks


def _equal_weights(batch: Batch, heads: int) -> Tensor:
    return torch.ones(len(batch.positions), heads, device=batch.positions.device)


class BlockIndexer:
    """A block's key is the mean of its tokens'. Every tensor-parallel rank runs all of the heads."""

    def __init__(self, build: Builder, index: BlockIndexShape, rope: Rope, eps: float) -> None:
        query_norm, key_norm = (1 + build.tensor(f"{name}_layernorm.weight", index.dim) for name in "qk")
        self.keys = keys = EntryPool(
            build, RowShape(index.dim, rope, 0, "index-fp8"), index.block, key_norm, eps
        )
        inputs = BlockIndexSpec(index.heads, index.block, query_norm, keys.writer_spec, build.max_drafts)
        self.inputs = build.kernel(BLOCK_INDEX, inputs)
        # No block is open at a page's edge, so snapshots need nothing from these.
        self.rings = build.declare(SlotPool(build.name("open_blocks"), inputs.ring_shape, torch.float32))
        spec = IndexerSpec(
            index.heads, keys.format, keys.page_rows, index.block, index.top_k, build.max_positions
        )
        self.choose = build.kernel(INDEXER, spec)

    def __call__(self, projected: Tensor, batch: Batch) -> RowLists:
        pages, weights = self.keys.cache(batch).pages, batch.plan(_equal_weights, self.choose.spec.heads)
        queries = self.inputs(projected, batch.caches[self.rings], pages, batch, self.keys.plan(batch).runs)
        return self.choose(queries, weights, pages, batch, batch.token_slots).lists


class BlockSparseAttention:
    def __init__(
        self, build: Builder, hidden_size: int, index: BlockIndexShape, projections: GatedProjections
    ) -> None:
        dense = projections.spec
        assert dense.rope is not None
        shape, dtype = ((index.heads + 1) * index.dim, hidden_size), build.target.dtype
        index_qk = DenseWeight((build / "indexer").tensor("index_qk_proj.weight", *shape, dtype=dtype))
        self.in_proj, self.o_proj = JointLinear(build, projections.qkvg, [index_qk]), projections.o_proj
        self.input_format = self.in_proj.input_format
        self.indexer = BlockIndexer(build / "indexer", index, dense.rope, dense.eps)
        spec = BlockAttentionSpec(dense, index.block, index.top_k, build.max_positions, build.max_drafts)
        self.attend = build.kernel(BLOCK_ATTENTION, spec)
        pool = PagedPool(
            build.name("kv"), dense.page_shape, self.attend.cache_dtype, index.block * index.top_k
        )
        self.cache = build.declare(pool)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        qkvg, index_qk = self.in_proj(x)
        lists = self.indexer(index_qk, batch)
        return self.o_proj(self.attend.over(lists, batch.token_slots, qkvg, batch.caches[self.cache], batch))
