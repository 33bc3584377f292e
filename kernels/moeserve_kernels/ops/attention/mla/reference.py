"""Multi-head latent attention over a paged cache, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8, Activations, Fp8Format, in_format
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat, LatentCache, plain_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.residual.norm.reference import rms_norm

# Bounds the temporary tensors that a long prompt needs.
VALUES_AT_ONCE = 1 << 26


@dataclass(frozen=True)
class MlaSpec:
    expansion: Tensor  # [heads, key_dim + value_dim, rank]: takes a latent to each head's key and value
    key_dim: int  # without the rotated channels, which follow these in a query
    rope: Rope
    latent_norm: Tensor  # [rank] float32
    eps: float
    scale: float
    page_size: int
    kv_scale: float | None = None  # if given, the cache holds FP8 values over it
    selected: int = 0  # if not 0, each query lists this many rows, and an FP8 cache has V3.2's format
    output_format: Fp8Format | None = None

    @property
    def heads(self) -> int:
        return self.expansion.shape[0]

    @property
    def value_dim(self) -> int:
        return self.expansion.shape[1] - self.key_dim

    @property
    def rank(self) -> int:
        return self.expansion.shape[2]

    def cache_format(self, dtype: torch.dtype) -> CacheFormat:
        if self.kv_scale and self.selected:
            return FORMATS["v3.2"].resized(self.rank + self.rope.dims, self.rope.dims)
        return plain_format(FP8 if self.kv_scale else dtype, self.rank, self.rope.dims)


class RowLists(NamedTuple):
    """The cache rows that each query sees."""

    rows: Tensor  # [tokens, width] int32; -1 is no row
    counts: Tensor | None = None  # [tokens] int32: the entries after this many are not read


def attend(
    queries: Tensor, keys: Tensor, visible: Tensor, scale: float, value_dim: int, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Every head reads the same keys, whose first channels are the values. Also gives the log-sum-exp.

    `queries` is [tokens, heads, channels], `keys` [tokens or 1, n, channels] and `visible` [tokens, n].
    """
    keys = keys.to(queries.dtype).float().squeeze(0)
    scores = (queries.float() @ keys.mT * scale).masked_fill(~visible[:, None], -torch.inf)
    total = scores.logsumexp(dim=2)
    if sinks is not None:
        total = torch.logaddexp(total, sinks)
    weights = (scores - total[..., None]).exp().masked_fill(~visible[:, None], 0).to(queries.dtype)
    return (weights.float() @ keys[..., :value_dim]).to(queries.dtype), total


def attend_listed(
    queries: Tensor, sources: Sequence[tuple[LatentCache, Tensor]], scale: float, output: Tensor,
    totals: Tensor, sinks: Tensor | None = None,
) -> None:  # fmt: skip
    """`attend` to the rows [tokens, n] that are listed for each cache."""
    visible = torch.cat([rows >= 0 for _, rows in sources], dim=1)
    step = max(VALUES_AT_ONCE // max(visible.shape[1] * queries.shape[2], 1), 1)
    for start in range(0, len(queries), step):
        some = slice(start, start + step)
        keys = torch.cat([cache.read(rows[some]) for cache, rows in sources], dim=1)
        output[some], totals[some] = attend(queries[some], keys, visible[some], scale, output.shape[2], sinks)


def cached_rows(batch: PagedBatch, slot: int, count: int, page_rows: int) -> Tensor:
    """Where a sequence's first `count` rows are, in a pool with `page_rows` of them to a page."""
    index = torch.arange(count, device=batch.page_table.device)
    return batch.page_table[slot, index // page_rows] * page_rows + index % page_rows


class Mla(Kernel[MlaSpec]):
    def __init__(self, spec: MlaSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None
        self.cache_format = spec.cache_format(target.dtype)
        self.cache_scale = spec.kv_scale if spec.kv_scale and not self.cache_format.group else 1.0

    def __call__(
        self,
        queries: Tensor,
        latents: Tensor,
        pages: Tensor,
        batch: PagedBatch,
        lists: RowLists | None = None,
    ) -> Activations:
        """Normalise and rotate, append to the cache's `pages`, and attend causally. Padding gives zeros.

        `queries` is [tokens, heads * (key_dim + rope)] and `latents` [tokens, rank + rope]; both may be
        slices of wider rows. With `lists`, a token sees only the rows listed for it, which must be
        all of its rows if it has no more than `selected`.
        """
        spec = self.spec
        cache = self.append(latents, pages, batch)
        absorbed = self._absorb_q(queries, batch.rope_positions)
        mixed = absorbed.new_zeros(len(absorbed), spec.heads, spec.rank)
        if lists:
            totals = torch.empty(mixed.shape[:2], device=mixed.device)
            attend_listed(absorbed, [(cache, Keys(cache, *lists).listed())], spec.scale, mixed, totals)
        else:
            self._causal(absorbed, cache, batch, mixed)
        values = torch.einsum("thr,hvr->thv", mixed.float(), spec.expansion[:, spec.key_dim :].float())
        return in_format((values * self.cache_scale).flatten(1).to(queries.dtype), self.output_format)

    def append(self, latents: Tensor, pages: Tensor, batch: PagedBatch) -> LatentCache:
        """Only write this step's rows."""
        spec = self.spec
        cache = LatentCache(pages, self.cache_format, spec.page_size)
        latent = rms_norm(latents[:, : spec.rank], spec.latent_norm, spec.eps)
        key = spec.rope.rotate(latents[:, None, spec.rank :], batch.rope_positions)[:, 0]
        cache.write(batch.cache_rows, torch.cat((latent, key), dim=1) * (1 / self.cache_scale))
        return cache

    def _absorb_q(self, queries: Tensor, positions: Tensor) -> Tensor:
        """Queries that score a cached row directly: [tokens, heads, rank + rope]."""
        spec = self.spec
        plain, turning = queries.unflatten(1, (spec.heads, -1)).split((spec.key_dim, spec.rope.dims), dim=2)
        latent = torch.einsum("thk,hkr->thr", plain.float(), spec.expansion[:, : spec.key_dim].float())
        return torch.cat((latent, spec.rope.rotate(turning, positions)), dim=2).to(queries.dtype)

    def _causal(self, absorbed: Tensor, cache: LatentCache, batch: PagedBatch, mixed: Tensor) -> None:
        spec = self.spec
        for span in batch.spans():
            keys = cache.read(cached_rows(batch, span.slot, span.length, spec.page_size))[None]
            order = torch.arange(span.length, device=keys.device)
            tokens = torch.arange(span.tokens.start, span.tokens.stop, device=keys.device)
            for some in tokens.split(max(VALUES_AT_ONCE // (spec.heads * span.length), 1)):
                visible = order < (span.length - span.tokens.stop + some + 1)[:, None]
                mixed[some] = attend(absorbed[some], keys, visible, spec.scale * self.cache_scale, spec.rank)[
                    0
                ]
