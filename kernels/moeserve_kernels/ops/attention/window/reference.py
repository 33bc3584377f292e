"""The sliding-window attention of DeepSeek V4 and V4.1, in plain torch.

Each slot has a ring of its newest rows, which decodes read. A chunk may be longer than a ring, so chunks read
a scratch cache instead: a copy of each one's ring, then all of their own rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, plain
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.common.planner import Planner
from moeserve_kernels.ops.attention.mla.keys import Keys, shared_plans
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.ops.attention.rotary.reference import (
    ApplyRope,
    ApplyRopeSpec,
    CacheWriter,
    CacheWriterSpec,
)
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseAttention, SparseSpec
from moeserve_kernels.ops.residual.norm.reference import Norm, NormSpec


@dataclass(frozen=True)
class WindowSpec:
    size: int
    ring: int  # rows: the window, and room for drafts that may be taken back


class WindowPlan(NamedTuple):
    ring_rows: Tensor  # [tokens] int32: -1 for padding, and where this step would overwrite it
    scratch_rows: Tensor  # [tokens] int32: -1 for decodes
    lists: RowLists  # each token's own row and those before it, newest first


class WindowCaches(NamedTuple):
    rings: Tensor  # [slots, page bytes]
    scratch: Tensor | None  # pages of the same size, if the step has chunks

    @classmethod
    def of(cls, rings: Tensor, ring: int, batch: PagedBatch) -> "WindowCaches":
        """Copies the chunks' rings, so it must come before this step's rows are written."""
        if not (chunks := batch.chunks):
            return cls(rings, None)
        copies = len(chunks.slots)
        scratch = rings.new_empty(copies - (-len(chunks.tokens) // ring), rings.shape[1])
        torch.index_select(rings, 0, chunks.slots, out=scratch[:copies])
        return cls(rings, scratch)


class WindowPlanner(Planner[WindowSpec]):
    def __call__(self, batch: PagedBatch) -> WindowPlan:
        runs, ring = Runs.of(batch), self.spec.ring
        back = torch.arange(self.spec.size, dtype=torch.int32, device=runs.slots.device)
        earlier, scratch_rows = runs.positions[:, None] - back, torch.full_like(runs.slots, -1)
        rows = runs.slots[:, None] * ring + earlier % ring
        if chunks := batch.chunks:
            own, first = slice(chunks.tokens.start, None), len(chunks.slots) * ring
            scratch_rows[own] = torch.arange(first, first + len(chunks.tokens), device=back.device)
            copies = runs.sequences[own, None] - (len(batch.decodes.slots) if batch.decodes else 0)
            copied, fresh = copies * ring + earlier[own] % ring, scratch_rows[own, None] - back
            rows[own] = torch.where(back <= runs.before[own, None], fresh, copied)
        seen = (earlier >= 0) & (runs.slots[:, None] != 0)
        lists = RowLists(torch.where(seen, rows, -1), seen.sum(dim=1, dtype=torch.int32))
        return WindowPlan(runs.ring_rows(ring), scratch_rows, lists)


@dataclass(frozen=True)
class PrologueSpec:
    query_norm: NormSpec
    writer: CacheWriterSpec  # a page is a ring


class WindowPrologue(Kernel[PrologueSpec]):
    def __init__(self, spec: PrologueSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.norm, self.writer = Norm(spec.query_norm, target), CacheWriter(spec.writer, target)

    def __call__(
        self, x: Tensor, caches: WindowCaches, plan: WindowPlan, rope_positions: Tensor
    ) -> Activations:
        """`x` is each token's query latent and then its row. Stores the row, and gives the normed latent."""
        latent, row = x.tensor_split([len(self.spec.query_norm.weight)], dim=1)
        self.writer(row, caches.rings, plan.ring_rows, rope_positions)
        if caches.scratch is not None:
            self.writer(row, caches.scratch, plan.scratch_rows, rope_positions)
        return self.norm(latent)


@dataclass(frozen=True)
class WindowAttentionSpec:
    core: SparseSpec  # its last cache is the window, and any before it holds compressed entries
    rope: Rope  # of a head's last channels
    page_size: int  # tokens in a page of entries
    query_eps: float | None = None  # if given, each query head is first scaled to a mean square of 1
    output_format: Fp8Format | None = None

    @property
    def query_rope(self) -> ApplyRopeSpec:
        heads, dim = self.core.heads, self.core.value_dim
        return ApplyRopeSpec(heads, dim, self.rope, dim - self.rope.dims, self.query_eps)

    @property
    def output_rope(self) -> ApplyRopeSpec:
        return replace(self.query_rope, eps=None, backwards=True, output_format=self.output_format)


class WindowAttention(Kernel[WindowAttentionSpec]):
    def __init__(self, spec: WindowAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.query_rope, self.output_rope = (
            ApplyRope(spec.query_rope, target),
            ApplyRope(spec.output_rope, target),
        )
        self.attend = SparseAttention(spec.core, target)

    def __call__(
        self, queries: Tensor, caches: WindowCaches, plan: WindowPlan, entries: Keys | None,
        batch: PagedBatch, early: bool = False,
    ) -> Activations:  # fmt: skip
        """One softmax over the window and any `entries`. Keys are values too, so the output is rotated back.

        `queries` is [tokens, heads * dim], and may be a slice of wider rows. With `early`, the caller
        promises that the previous kernel wrote nothing else that is read here.
        """
        heads = plain(self.query_rope(queries, batch.rope_positions)).unflatten(1, (self.spec.core.heads, -1))
        mixed = torch.empty_like(heads)
        for tokens, keys in self.parts(caches, plan, entries, batch):
            self.attend(heads[tokens], keys, mixed[tokens])
        return self.output_rope(mixed.flatten(1), batch.rope_positions)

    def parts(
        self, caches: WindowCaches, plan: WindowPlan, entries: Keys | None, batch: PagedBatch
    ) -> Iterator[tuple[slice, Keys]]:
        """The tokens and keys of the decodes, and then of the chunks."""
        core, decoded = self.spec.core, batch.decodes.num_tokens if batch.decodes else 0
        for start, stop, pages in (0, decoded, caches.rings), (decoded, len(batch.positions), caches.scratch):
            if start < stop and pages is not None:
                window = LatentCache(pages, *core.caches[-1])
                keys = Keys(window, *plan.lists, plans=batch.plan(shared_plans, "window"))
                if entries:
                    keys = replace(entries, extra_cache=window, extra_index=keys.index)
                yield slice(start, stop), keys.of_tokens(slice(start, stop))
