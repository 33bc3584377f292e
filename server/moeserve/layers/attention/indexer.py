"""Caches of entries, and the indexer that chooses among them for sparse attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import PagedPool
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat, LatentCache, plain_format
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.attention.compressor import COMPRESSION_PLANNER, CompressionPlan
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import RowLists
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec

# Keys of `Batch.carried`.
TOP_K_ROWS, TOP_K_COUNTS, CANDIDATES = "top-k rows", "top-k counts", "candidate blocks"


@dataclass(frozen=True)
class RowShape:
    """A key, or a key that is also a value, of which RoPE rotates the channels from `first` on."""

    dim: int
    rope: Rope
    first: int
    compact: str  # the name of its format in an FP8 cache

    def format(self, build: Builder) -> CacheFormat:
        if build.fp8_cache:
            return FORMATS[self.compact].resized(self.dim, self.rope.dims)
        return plain_format(build.target.dtype, self.dim)


class EntryPool:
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
        self.writer_spec = CacheWriterSpec(
            self.format, self.page_rows, shape.rope, shape.first, norm, norm_bias, eps
        )
        self._planner = build.kernel(COMPRESSION_PLANNER, ratio)
        page = (self.format.page_bytes(self.page_rows),)
        self._name = build.declare(
            PagedPool(build.name("entries"), page, torch.uint8, top_k and top_k * ratio)
        )

    def plan(self, batch: Batch) -> CompressionPlan:
        return batch.plan(self._planner)

    def cache(self, batch: Batch) -> LatentCache:
        return LatentCache(batch.caches[self._name], self.format, self.page_rows)


class CompressedCache(EntryPool):
    """A pool whose rows are given whole."""

    def __init__(
        self, build: Builder, shape: RowShape, ratio: int, norm: Tensor | None, eps: float,
        norm_bias: Tensor | None = None, top_k: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(build, shape, ratio, norm, eps, norm_bias, top_k)
        self._writer = build.kernel(CACHE_WRITER, self.writer_spec)

    def write(self, x: Tensor, batch: Batch) -> None:
        """Store the rows of the tokens that complete an entry."""
        plan = self.plan(batch)
        self._writer(x, self.cache(batch).pages, plan.rows, plan.rope_positions)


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

    def __init__(self, build: Builder, heads: IndexHeads, keys: EntryPool) -> None:
        shape = keys.shape
        self.heads, self.keys = heads, keys
        spec = IndexerSpec(
            heads.count, keys.format, keys.page_rows, keys.ratio, heads.top_k, build.max_positions,
            heads.block, heads.top_blocks, heads.narrowed, fp8_queries=True,
        )  # fmt: skip
        self.choose = build.kernel(INDEXER, spec)
        rope = ApplyRopeSpec(
            heads.count, shape.dim, shape.rope, shape.first, output_format=self.choose.input_format
        )
        self.rope = build.kernel(APPLY_ROPE, rope)

    def __call__(self, queries: Tensor, head_weights: Tensor, batch: Batch) -> None:
        """Leaves its choice in the batch, for this layer and those after it.

        Scores are only compared, so the constant factors of the published formula are left out.
        """
        rotated, pages = (
            self.rope(queries, batch.rope_positions),
            self.keys.cache(batch).pages,
        )
        blocks = batch.carried[CANDIDATES] if self.heads.narrowed else None
        (rows, counts), named = self.choose(rotated, head_weights, pages, batch, batch.token_slots, blocks)
        assert counts is not None
        batch.carried.update({TOP_K_ROWS: rows, TOP_K_COUNTS: counts})
        if named is not None:
            batch.carried[CANDIDATES] = named


def carried_top_k(batch: Batch) -> RowLists:
    """What the latest indexer chose."""
    return RowLists(batch.carried[TOP_K_ROWS], batch.carried[TOP_K_COUNTS])


def index_queries(build: Builder, heads: IndexHeads, dim: int) -> Weight:
    """The projection from the query's latent to an indexer's queries."""
    return build.weight("wq_b", heads.count * dim, heads.query_rank)


def head_weights(build: Builder, hidden_size: int, heads: IndexHeads) -> Weight:
    """The projection that weighs an indexer's heads. Its output must be float32."""
    return build.weight("weights_proj", heads.count, hidden_size)
