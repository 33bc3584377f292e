"""Attention over a window of recent tokens and, in the same softmax, over entries from further back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from moeserve.layers.attention.indexer import EntryPool, LightningIndexer, RowShape, carried_top_k
from moeserve.layers.attention.mla import beside, local_count
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.linear import grouped_linear, linear
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.attention.mla.keys import Keys, shared_plans
from moeserve_kernels.ops.attention.rotary import CacheWriterSpec
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec
from moeserve_kernels.ops.attention.window import (
    WINDOW_ATTENTION,
    WINDOW_PLANNER,
    WINDOW_PROLOGUE,
    PrologueSpec,
    WindowAttentionSpec,
    WindowCaches,
    WindowSpec,
)
from moeserve_kernels.ops.residual.norm import NormSpec


@dataclass(frozen=True)
class CompressedKv:
    """The entries that a layer sees beyond its window."""

    entries: EntryPool
    # From the layer's input: writes any new entries and index keys, and gives the indexer's head weights.
    prepare: Callable[[Activations, Batch], Tensor | None] | None
    # The latest indexer, whose top-k this layer attends to. Without one, it attends to all entries.
    indexer: LightningIndexer | None = None
    index_queries: Weight | None = None  # the indexer's projection, if it runs in this layer

    def keys(self, batch: Batch) -> Keys:
        cache = self.entries.cache(batch)
        plans = batch.plan(shared_plans, self.entries.ratio, self.indexer and self.indexer.heads)
        if self.indexer:
            return Keys(cache, *carried_top_k(batch), plans=plans)
        return Keys(cache, batch.page_table, self.entries.plan(batch).visible, batch.token_slots, plans=plans)


@dataclass(frozen=True)
class WindowHeads:
    count: int
    query_rank: int
    output_groups: int
    output_rank: int
    window: int
    unit_queries: bool  # each query head is scaled to a mean square of 1


class CompressedSparseAttention:
    """One row for each token is both the key and the value of every head."""

    def __init__(
        self,
        build: Builder,
        hidden_size: int,
        heads: WindowHeads,
        row: RowShape,
        eps: float,
        compressed: CompressedKv | None,
    ) -> None:
        group, self.compressed = build.meshes.tensor, compressed
        groups = local_count(heads.output_groups, "groups of attention heads", group)
        rank, width = heads.query_rank, heads.count * row.dim
        self.in_proj = linear(
            build, build.weight("wq_a", rank, hidden_size), build.weight("wkv", row.dim, hidden_size)
        )
        self.input_format = self.in_proj.input_format
        wq_b = [build.weight("wq_b", width, rank, rows=group.shard(heads.count, row.dim))]
        if compressed and compressed.index_queries:
            wq_b.append(compressed.index_queries)
            self.compressed = replace(compressed, index_queries=None)  # the GEMM keeps its own copy
        self.wq_b, self.query_width = linear(build, *wq_b), wq_b[0].shape[0]
        # Each group of heads has a narrow projection of its own, and one more joins them.
        narrow, share = (
            heads.output_groups * heads.output_rank,
            group.shard(heads.output_groups, heads.output_rank),
        )
        self.wo_b = linear(build, build.weight("wo_b", hidden_size, narrow, columns=share))
        wo_a = build.weight("wo_a", narrow, width // heads.output_groups, rows=share)
        self.wo_a = grouped_linear(build, wo_a, groups, self.wo_b.input_format)

        format, ring = row.format(build), heads.window + build.max_drafts
        self.planner = build.kernel(WINDOW_PLANNER, WindowSpec(heads.window, ring))
        self.rings = build.declare(SlotPool(build.name("window"), (format.page_bytes(ring),), torch.uint8))
        query_norm = NormSpec(build.tensor("q_norm.weight", rank), eps, self.wq_b.input_format)
        writer = CacheWriterSpec(
            format, ring, row.rope, row.first, build.tensor("kv_norm.weight", row.dim), eps=eps
        )
        self.prologue = build.kernel(WINDOW_PROLOGUE, PrologueSpec(query_norm, writer))

        caches = [(compressed.entries.format, compressed.entries.page_rows)] if compressed else []
        sinks = build.tensor("attn_sink", heads.count, rows=group.shard(heads.count))
        paged = compressed is not None and compressed.indexer is None
        core = SparseSpec(len(sinks), row.dim, row.dim**-0.5, (*caches, (format, ring)), paged, sinks)
        query_eps = eps if heads.unit_queries else None
        spec = WindowAttentionSpec(core, row.rope, build.page_size, query_eps, self.wo_a.input_format)
        self.attend = build.kernel(WINDOW_ATTENTION, spec)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """The compressors run beside the GEMMs that make the queries."""
        compressed, plan = self.compressed, batch.plan(self.planner)
        caches = WindowCaches.of(batch.caches[self.rings], self.planner.spec.ring, batch)
        saved_rows = batch.snapshot_rows(self.planner.spec.ring)
        join, head_weights = None, None
        if compressed and compressed.prepare:
            compressed.entries.plan(batch)  # plans are made on the main stream
            head_weights, join = beside(partial(compressed.prepare, x, batch), batch)
        projected = self.in_proj(x)
        if saved_rows is not None:
            # By the same kernel, so that the rows have the same bits.
            snapshots = caches._replace(rings=batch.snapshots[self.rings])
            self.prologue(projected, snapshots, plan._replace(ring_rows=saved_rows), batch.rope_positions)
        latent = self.prologue(projected, caches, plan, batch.rope_positions)
        queries, index_queries = self.wq_b(latent).tensor_split([self.query_width], dim=1)
        if join:
            join()
        if index_queries.shape[1]:
            assert compressed and compressed.indexer and head_weights is not None
            compressed.indexer(index_queries, head_weights, batch)
        entries = compressed.keys(batch) if compressed else None
        return self.wo_b(self.wo_a(self.attend(queries, caches, plan, entries, batch, early=join is None)))
