"""Attention over a window of recent tokens and, in the same softmax, over entries from further back."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeserve.layers.attention.indexer import CompressedCache, RowShape
from moeserve.layers.attention.mla import local_count
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.linear import linear
from moeserve.layers.norm import rms_norm
from moeserve_kernels.formats.activations import Activations, Fp8Activations, plain
from moeserve_kernels.ops.attention.mla import RowLists
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec

TOP_K_ROWS, TOP_K_COUNTS = "top-k rows", "top-k counts"  # in `Batch.carried`


class WindowPlan:
    """Where a step's rows go in the sliding window, and which rows each token sees there.

    Each slot has a ring of its newest rows, which decodes read. A chunk may be longer than a ring, so
    chunks read a scratch cache instead: a copy of each one's ring, then all of their own rows.
    """

    def __init__(self, batch: Batch, window: int, ring: int) -> None:
        self.decoded = batch.decodes.num_tokens if batch.decodes else 0
        self.ring_rows = batch.runs.ring_rows(ring)
        self.scratch_rows = self._scratch_rows(batch, ring)
        self.window = self._window(batch, window, ring)

    def _scratch_rows(self, batch: Batch, ring: int) -> Tensor:
        """Where the chunks' own tokens go in the scratch cache."""
        positions = batch.positions
        first = len(batch.chunks.slots) * ring if batch.chunks else 0
        end = first + len(positions) - self.decoded
        return torch.arange(first, end, dtype=positions.dtype, device=positions.device)

    def _window(self, batch: Batch, size: int, ring: int) -> RowLists:
        """Each token's own row and those before it, newest first."""
        runs, own = batch.runs, slice(self.decoded, None)
        back = torch.arange(size, dtype=torch.int32, device=runs.slots.device)
        earlier = runs.positions[:, None] - back
        rows = runs.slots[:, None] * ring + earlier % ring
        if batch.chunks:
            copies = runs.sequences[own, None] - (len(batch.decodes.slots) if batch.decodes else 0)
            copied, fresh = copies * ring + earlier[own] % ring, self.scratch_rows[:, None] - back
            rows[own] = torch.where(back <= runs.before[own, None], fresh, copied)
        seen = (earlier >= 0) & (runs.slots[:, None] != 0)
        return RowLists(torch.where(seen, rows, -1), seen.sum(dim=1, dtype=torch.int32))


def carry_top_k(batch: Batch, lists: RowLists) -> None:
    """Leave an indexer's choice for its own layer and those after it."""
    rows, counts = lists
    assert counts is not None
    batch.carried.update({TOP_K_ROWS: rows, TOP_K_COUNTS: counts})


@dataclass(frozen=True)
class CompressedKv:
    """The entries that a layer sees beyond its window."""

    entries: CompressedCache
    # From the layer's input and its query's latent: write new entries, and run any indexer.
    prepare: Callable[[Activations, Activations, Batch], None]
    sparse: bool  # it sees the latest indexer's top-k, and not all entries

    def keys(self, batch: Batch) -> Keys:
        cache = self.entries.cache(batch)
        if self.sparse:
            return Keys(cache, batch.carried[TOP_K_ROWS], batch.carried[TOP_K_COUNTS])
        return Keys(cache, batch.page_table, self.entries.plan(batch).visible, batch.runs.slots)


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
        self.group, self.compressed, self.window = build.meshes.tensor, compressed, heads.window
        groups = local_count(heads.output_groups, "groups of attention heads", self.group)
        count, rank = heads.count // self.group.size, heads.query_rank
        self.widths = [rank, row.dim]
        self.in_proj = linear(
            build, build.weight("wq_a", rank, hidden_size), build.weight("wkv", row.dim, hidden_size)
        )
        share = self.group.shard(heads.count, row.dim)
        self.wq_b = linear(build, build.weight("wq_b", heads.count * row.dim, rank, rows=share))
        self.q_norm = rms_norm(build / "q_norm", rank, eps, self.wq_b.input_format)
        self._build_outputs(build, hidden_size, heads, row.dim)
        turn = ApplyRopeSpec(count, row.dim, row.rope, row.first)
        self.turn = build.kernel(APPLY_ROPE, replace(turn, eps=eps if heads.unit_queries else None))
        output_format = self.wo_a[0].input_format
        self.inverse_rope = build.kernel(
            APPLY_ROPE, replace(turn, backwards=True, groups=groups, output_format=output_format)
        )

        format, ring = row.format(build), heads.window + build.max_drafts
        norm = build.tensor("kv_norm.weight", row.dim)
        self.write = build.kernel(
            CACHE_WRITER, CacheWriterSpec(format, ring, row.rope, row.first, norm, eps=eps)
        )
        self.rings = build.declare(SlotPool(build.name("window"), (format.page_bytes(ring),), torch.uint8))
        caches = [(compressed.entries.format, compressed.entries.page_rows)] if compressed else []
        sinks = build.tensor("attn_sink", heads.count, rows=self.group.shard(heads.count))
        paged = compressed is not None and not compressed.sparse
        spec = SparseSpec(count, row.dim, row.dim**-0.5, (*caches, (format, ring)), paged, sinks)
        self.attend = build.kernel(SPARSE_MLA, spec)
        self.input_format = self.in_proj.input_format

    def _build_outputs(self, build: Builder, hidden_size: int, heads: WindowHeads, dim: int) -> None:
        """Each group of heads has a narrow projection of its own, and one more joins them."""
        groups, rank = heads.output_groups, heads.output_rank
        shape = groups * rank, heads.count // groups * dim
        self.wo_a = [
            linear(build, build.weight("wo_a", *shape, rows=slice(i * rank, (i + 1) * rank)))
            for i in range(groups)[self.group.shard(groups)]
        ]
        self.wo_b = linear(
            build, build.weight("wo_b", hidden_size, shape[0], columns=self.group.shard(groups, rank))
        )

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        positions = batch.rope_positions
        plan = batch.plan(WindowPlan, self.window, self.write.spec.page_rows)
        query_latent, row = self.in_proj(x).split_with_sizes(self.widths, dim=1)
        normed = self.q_norm(query_latent)
        queries = plain(self.turn(self.wq_b(normed), positions)).unflatten(1, (-1, row.shape[1]))
        if self.compressed:
            self.compressed.prepare(x, normed, batch)
        mixed = torch.empty_like(queries)
        for tokens, pages in self._store(row, batch, plan):
            self.attend(queries[tokens], self._keys(batch, plan, tokens, pages), mixed[tokens])
        grouped = _cut(self.inverse_rope(mixed.flatten(1), positions), len(self.wo_a))
        narrow = [project(rows) for project, rows in zip(self.wo_a, grouped, strict=True)]
        return self.wo_b(torch.cat(narrow, dim=1))

    def _store(self, row: Tensor, batch: Batch, plan: WindowPlan) -> list[tuple[slice, Tensor]]:
        """Write this step's rows. Gives the decodes and the chunks, each with the pages of their windows."""
        rings = batch.caches[self.rings]
        parts = [(slice(plan.decoded), rings)] if batch.decodes else []
        if chunks := batch.chunks:
            own, copies = slice(plan.decoded, None), len(chunks.slots)
            scratch = rings.new_empty(
                copies - (-len(plan.scratch_rows) // self.write.spec.page_rows), rings.shape[1]
            )
            torch.index_select(rings, 0, chunks.slots, out=scratch[:copies])
            self.write(row[own], scratch, plan.scratch_rows, batch.rope_positions[own])
            parts.append((own, scratch))
        self.write(row, rings, plan.ring_rows, batch.rope_positions)
        return parts

    def _keys(self, batch: Batch, plan: WindowPlan, tokens: slice, pages: Tensor) -> Keys:
        near = Keys(self.write.cache(pages), *plan.window).of_tokens(tokens)
        if not self.compressed:
            return near
        return replace(
            self.compressed.keys(batch).of_tokens(tokens), extra_cache=near.cache, extra_index=near.index
        )


def _cut(rows: Activations, parts: int) -> list[Activations]:
    if isinstance(rows, Tensor):
        return list(rows.tensor_split(parts))
    pairs = zip(rows.values.tensor_split(parts), rows.scales.tensor_split(parts), strict=True)
    return [Fp8Activations(values, scales, rows.format) for values, scales in pairs]
