"""Caches of entries, and the indexer that chooses among them for sparse attention."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool
from moeserve.layers.linear import linear
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat, LatentCache, plain_format
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec, TopK
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec


@dataclass(frozen=True)
class RowShape:
    """A key, or a key that is also a value, of which RoPE turns the channels from `first` on."""

    dim: int
    rope: Rope
    first: int
    compact: str  # the name of its format in an FP8 cache

    def format(self, build: Builder) -> CacheFormat:
        if build.fp8_cache:
            return FORMATS[self.compact].resized(self.dim, self.rope.dims)
        return plain_format(build.target.dtype, self.dim)


class CompressionPlan(NamedTuple):
    """Where a step's tokens stand in groups of `ratio`. Each field is int32 [tokens]."""

    rows: Tensor  # of the entry that the token completes, or -1
    rope_positions: Tensor  # of its group's first token
    visible: Tensor  # how many entries it may see

    @classmethod
    def of(cls, batch: Batch, ratio: int) -> "CompressionPlan":
        offsets, live = batch.positions % ratio, batch.runs.slots != 0
        rows = torch.where(live & (offsets == ratio - 1), batch.cache_rows // ratio, -1)
        return cls(rows, batch.rope_positions - offsets, (batch.positions + 1) // ratio * live)


class CompressedCache:
    """A paged pool with a row for every `ratio` tokens. Rows pass through any `norm`, and then RoPE.

    If an indexer chooses among them, a query reads at most `top_k`.
    """

    def __init__(
        self, build: Builder, shape: RowShape, ratio: int, norm: Tensor | None, eps: float,
        norm_bias: Tensor | None = None, top_k: int | None = None,
    ) -> None:  # fmt: skip
        if build.page_size % ratio:
            raise StartupError(f"--block-size must be a multiple of {ratio} for this model.")
        self.shape, self.ratio = shape, ratio
        self.format, self.page_rows = shape.format(build), build.page_size // ratio
        spec = CacheWriterSpec(self.format, self.page_rows, shape.rope, shape.first, norm, norm_bias, eps)
        self._writer = build.kernel(CACHE_WRITER, spec)
        page = (self.format.page_bytes(self.page_rows),)
        self._name = build.declare(
            PagedPool(build.name("entries"), page, torch.uint8, top_k and top_k * ratio)
        )

    def plan(self, batch: Batch) -> CompressionPlan:
        return batch.plan(CompressionPlan.of, self.ratio)

    def write(self, x: Tensor, batch: Batch) -> None:
        """Store the rows of the tokens that complete an entry."""
        plan = self.plan(batch)
        self._writer(x, batch.caches[self._name], plan.rows, plan.rope_positions)

    def cache(self, batch: Batch) -> LatentCache:
        return self._writer.cache(batch.caches[self._name])


@dataclass(frozen=True)
class IndexHeads:
    count: int
    top_k: int
    query_rank: int
    block: int = 0  # this and the rest are as in `IndexerSpec`
    top_blocks: int = 0
    narrowed: bool = False


class LightningIndexer:
    """Every tensor-parallel rank runs all of its heads, so the ranks agree without a collective."""

    def __init__(self, build: Builder, hidden_size: int, heads: IndexHeads, keys: CompressedCache) -> None:
        shape = keys.shape
        self.keys = keys
        self.wq_b = linear(build, build.weight("wq_b", heads.count * shape.dim, heads.query_rank))
        self.weights_proj = linear(
            build, build.weight("weights_proj", heads.count, hidden_size), float32_output=True
        )
        self.turn = build.kernel(APPLY_ROPE, ApplyRopeSpec(heads.count, shape.dim, shape.rope, shape.first))
        spec = IndexerSpec(
            heads.count, keys.format, keys.page_rows, keys.ratio, heads.top_k, build.max_positions,
            heads.block, heads.top_blocks, heads.narrowed,
        )  # fmt: skip
        self.choose = build.kernel(INDEXER, spec)

    def __call__(
        self, x: Activations, query_latent: Activations, batch: Batch, blocks: Tensor | None = None
    ) -> TopK:
        """Scores are only compared, so the constant factors of the published formula are left out."""
        queries = plain(self.turn(self.wq_b(query_latent), batch.rope_positions))
        pages = self.keys.cache(batch).pages
        return self.choose(queries, self.weights_proj(x), pages, batch, batch.token_slots, blocks)
