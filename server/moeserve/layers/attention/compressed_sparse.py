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
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.mla import RowLists
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec


@dataclass(frozen=True)
class Groups:
    """For one ratio of tokens to entries. Each field is int32 [tokens]."""

    rows: Tensor  # of the entry that the token completes, or -1
    positions: Tensor  # of its group's first token
    visible: Tensor  # how many entries it may see


class Step:
    """What the layers of one forward pass share: where rows go, and what the latest indexer chose.

    Each slot has a ring of its newest rows, which decodes read. A chunk may be longer than a ring, so
    chunks read a scratch cache instead: a copy of each one's ring, then all of their own rows.
    """

    def __init__(self, batch: Batch, window: int, ring: int, ratios: set[int]) -> None:
        self.batch, self.runs = batch, Runs.of(batch)
        self.decoded = batch.decodes.num_tokens if batch.decodes else 0
        self.ring_rows = self.runs.ring_rows(ring)
        self.groups = {ratio: self._groups(ratio) for ratio in ratios}
        self.chosen: RowLists | None = None
        self.candidates: Tensor | None = None
        self.scratch_rows = self._scratch_rows(ring)
        self.window = self._window(window, ring)

    def _scratch_rows(self, ring: int) -> Tensor:
        """Where the chunks' own tokens go in the scratch cache."""
        positions = self.runs.positions
        first = len(self.batch.chunks.slots) * ring if self.batch.chunks else 0
        end = first + len(positions) - self.decoded
        return torch.arange(first, end, dtype=positions.dtype, device=positions.device)

    def _window(self, size: int, ring: int) -> RowLists:
        """Each token's own row and those before it, newest first."""
        runs, batch, own = self.runs, self.batch, slice(self.decoded, None)
        back = torch.arange(size, dtype=torch.int32, device=runs.slots.device)
        earlier = runs.positions[:, None] - back
        rows = runs.slots[:, None] * ring + earlier % ring
        if batch.chunks:
            copies = runs.sequences[own, None] - (len(batch.decodes.slots) if batch.decodes else 0)
            copied, fresh = copies * ring + earlier[own] % ring, self.scratch_rows[:, None] - back
            rows[own] = torch.where(back <= runs.before[own, None], fresh, copied)
        seen = (earlier >= 0) & (runs.slots[:, None] != 0)
        return RowLists(torch.where(seen, rows, -1), seen.sum(dim=1, dtype=torch.int32))

    def _groups(self, ratio: int) -> Groups:
        positions, live = self.runs.positions, self.runs.slots != 0
        rows = torch.where(live & (positions % ratio == ratio - 1), self.batch.cache_rows // ratio, -1)
        return Groups(rows, positions - positions % ratio, (positions + 1) // ratio * live)

    def write(self, entries: CompressedCache, x: Tensor) -> None:
        groups = self.groups[entries.ratio]
        entries.write(x, self.batch, groups.rows, groups.positions)


@dataclass(frozen=True)
class CompressedKv:
    """The entries that a layer sees beyond its window."""

    entries: CompressedCache
    prepare: Callable[
        [Activations, Activations, Step], None
    ]  # from the input and the query's latent: write, and choose
    chosen: bool  # it sees the latest indexer's choice, and not all entries

    def keys(self, step: Step) -> Keys:
        cache = self.entries.cache(step.batch)
        if self.chosen:
            assert step.chosen is not None
            return Keys(cache, *step.chosen)
        return Keys(cache, step.batch.page_table, step.groups[self.entries.ratio].visible, step.runs.slots)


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
        distant: CompressedKv | None,
    ) -> None:
        self.group, self.distant = build.meshes.tensor, distant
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
        caches = [(distant.entries.format, distant.entries.page_rows)] if distant else []
        sinks = build.tensor("attn_sink", heads.count, rows=self.group.shard(heads.count))
        paged = distant is not None and not distant.chosen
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

    def __call__(self, x: Activations, step: Step) -> Tensor:
        positions = step.batch.positions
        query_latent, row = self.in_proj(x).split_with_sizes(self.widths, dim=1)
        normed = self.q_norm(query_latent)
        queries = plain(self.turn(self.wq_b(normed), positions)).unflatten(1, (-1, row.shape[1]))
        if self.distant:
            self.distant.prepare(x, normed, step)
        mixed = torch.empty_like(queries)
        for tokens, pages in self._store(row, step):
            self.attend(queries[tokens], self._keys(step, tokens, pages), mixed[tokens])
        grouped = _cut(self.inverse_rope(mixed.flatten(1), positions), len(self.wo_a))
        narrow = [project(rows) for project, rows in zip(self.wo_a, grouped, strict=True)]
        return self.group.all_reduce(self.wo_b(torch.cat(narrow, dim=1)))

    def _store(self, row: Tensor, step: Step) -> list[tuple[slice, Tensor]]:
        """Write this step's rows. Gives the decodes and the chunks, each with the pages of their windows."""
        batch = step.batch
        rings = batch.caches[self.rings]
        parts = [(slice(step.decoded), rings)] if batch.decodes else []
        if chunks := batch.chunks:
            own, copies = slice(step.decoded, None), len(chunks.slots)
            scratch = rings.new_empty(
                copies - (-len(step.scratch_rows) // self.write.spec.page_rows), rings.shape[1]
            )
            torch.index_select(rings, 0, chunks.slots, out=scratch[:copies])
            self.write(row[own], scratch, step.scratch_rows, batch.positions[own])
            parts.append((own, scratch))
        self.write(row, rings, step.ring_rows, batch.positions)
        return parts

    def _keys(self, step: Step, tokens: slice, pages: Tensor) -> Keys:
        near = Keys(self.write.cache(pages), *step.window).of_tokens(tokens)
        if not self.distant:
            return near
        return replace(
            self.distant.keys(step).of_tokens(tokens), extra_cache=near.cache, extra_index=near.index
        )


def _cut(rows: Activations, parts: int) -> list[Activations]:
    if isinstance(rows, Tensor):
        return list(rows.tensor_split(parts))
    pairs = zip(rows.values.tensor_split(parts), rows.scales.tensor_split(parts), strict=True)
    return [Fp8Activations(values, scales, rows.format) for values, scales in pairs]
