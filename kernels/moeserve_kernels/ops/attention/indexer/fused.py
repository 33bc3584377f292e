"""The indexer on a GPU: scores for as many tokens as the scratch memory holds, then their top-k."""

from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Activations
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.triton_latent_cache import PageLayout, powers_of_two
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.ops.attention.indexer.reference import Indexer, IndexerSpec, TopK
from moeserve_kernels.ops.attention.indexer.triton_scores import score
from moeserve_kernels.ops.attention.indexer.triton_top_k import COUNT_BITS, top_k
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.runtime.cuda.launch import (
    Argument,
    CudaKernel,
    cuda_refusal,
    hopper_refusal,
    shared_kernel,
)
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

KEYS = 64  # in a tile of scores
ROW_MULTIPLE = 256  # of a row of scores: whole tiles of keys, and aligned rows of block peaks


@dataclass(frozen=True)
class ScoreTile:
    tokens: int
    programs_per_sm: int = 8
    stages: int = 4


@dataclass(frozen=True)
class ScoreRows:
    """Rows of scratch memory for the tokens from `first` on. Both kernels' arguments start with these."""

    scores: Tensor  # [tokens, width] float32
    first: int
    batch: PagedBatch
    slots: Tensor
    dense: int = 0  # a narrowed indexer's token that sees no more entries than this has a score for every one

    @property
    def arguments(self) -> tuple[Argument, ...]:
        table, width = self.batch.page_table, self.scores.shape[1]
        return self.scores, width, self.first, table, table.stride(0), self.slots, self.batch.positions


class TritonIndexer(TritonKernel[IndexerSpec], Indexer):
    def __init__(self, spec: IndexerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.scores_at_once = 1 << 26
        self.ranked_at_once = 4096
        # The narrowest GEMM has 16 columns, so with few heads a decode's drafts share their keys for free.
        free = 1 if spec.narrowed else min(self._tile_of(columns=16).tokens, 4)
        self.lone_tile, self.shared_tile = ScoreTile(free, programs_per_sm=16), self._tile_of(columns=128)
        self.pair_tile = ScoreTile(min(self.shared_tile.tokens, 2), programs_per_sm=12)
        self._constants = {
            "RATIO": spec.ratio,
            "BLOCK": spec.block or 4,
            "LISTED": spec.top_blocks * spec.narrowed,
            "ALL_KEPT": min(spec.top_k, spec.top_blocks * spec.block or spec.top_k),
        }

    def _tile_of(self, columns: int) -> ScoreTile:
        """The order of the sum over heads follows the tile, so deterministic mode has only one."""
        together = max(columns // triton.next_power_of_2(self.spec.heads), 1)
        return ScoreTile(1 if self.target.deterministic else together)

    @classmethod
    def refusal(cls, spec: IndexerSpec, target: Target) -> str | None:
        format = spec.format
        if spec.block & (spec.block - 1):
            return "needs blocks of a power of two"
        if spec.max_positions // spec.ratio >= 2**COUNT_BITS.value:
            return "needs a shorter context"
        if format.tail or format.groups > 1 or format.body_type not in ("bfloat16", "e4m3"):
            return "needs BF16 keys, or FP8 keys with one scale"
        return super().refusal(spec, target) or powers_of_two(format.channels)

    def __call__(
        self, queries: Activations, weights: Tensor, pages: Tensor, batch: PagedBatch, slots: Tensor,
        blocks: Tensor | None = None,
    ) -> TopK:  # fmt: skip
        spec, tokens = self.spec, len(slots)
        queries = to_format(queries, self.input_format, self.target)
        lists = RowLists(slots.new_empty(tokens, spec.top_k), slots.new_empty(tokens))
        chosen = TopK(lists, slots.new_empty(tokens, spec.top_blocks) if spec.names_blocks else None)
        parts = []  # their tokens, how many in a row may share keys, the most entries, and `ScoreRows.dense`
        if decodes := batch.decodes:
            dense = self._dense_entries(decodes.width)
            parts.append((range(decodes.num_tokens), decodes.width, spec.max_positions // spec.ratio, dense))
        if chunks := batch.chunks:
            run, entries = len(chunks.tokens), min(chunks.max_context, chunks.total_context) // spec.ratio
            parts.append((chunks.tokens, run, entries, entries if entries <= self._dense_entries(run) else 0))
        for part, run, entries, dense in parts:
            sources: list[Tensor | None] = [None]  # a launch scores every entry, or those in these blocks
            if spec.narrowed:
                sources = [*[None] * (dense > 0), *[blocks] * (dense < entries)]
                entries = min(entries, max(dense, spec.top_blocks * spec.block))
            width = triton.cdiv(max(entries, 1), ROW_MULTIPLE) * ROW_MULTIPLE
            step = max(self.scores_at_once // width, 1)
            step = step // run * run or step
            scores = weights.new_empty(min(step, len(part)), width)
            for first in part[::step]:
                rows = ScoreRows(scores[: part.stop - first], first, batch, slots, dense)
                for source in sources:
                    self._score(rows, min(run, step), queries, weights, pages, source)
                self._top_k(rows, blocks, chosen)
        return chosen

    def _dense_entries(self, run: int) -> int:
        """Up to how many entries a narrowed indexer scores them all, so that `run` tokens share keys."""
        return 0

    def _score(
        self, rows: ScoreRows, run: int, queries: Activations, weights: Tensor, pages: Tensor,
        blocks: Tensor | None,
    ) -> None:  # fmt: skip
        spec, tokens = self.spec, len(rows.scores)
        sharing = run if blocks is None else 1
        tile = next(
            (tile for tile in (self.lone_tile, self.pair_tile) if sharing <= tile.tokens), self.shared_tile
        )
        tiles = triton.cdiv(tokens, run) * triton.cdiv(run, tile.tokens)
        sms, key_tiles = self.target.num_sms, rows.scores.shape[1] // KEYS
        splits = min(triton.cdiv(tile.programs_per_sm * sms, tiles), 4 * sms, key_tiles)
        cache = LatentCache(pages, spec.format, spec.page_rows)
        arguments = *rows.arguments, blocks, rows.dense, rows.first + tokens, run
        self._launch_scores(tile, (tiles, splits), arguments, queries, weights, cache)

    def _launch_scores(
        self, tile: ScoreTile, grid: tuple[int, int], tokens: tuple[Argument, ...], queries: Activations,
        weights: Tensor, cache: LatentCache,
    ) -> None:  # fmt: skip
        spec = self.spec
        values, scales = (queries, None) if isinstance(queries, Tensor) else (queries.values, queries.scales)
        launch(
            score, grid, self.target, *tokens, values, values.stride(0), scales, weights, weights.stride(0),
            cache.pages, PAGE=PageLayout.of(cache), HEADS=spec.heads,
            HEAD_BLOCK=max(triton.next_power_of_2(spec.heads), 16 // tile.tokens), TOKENS=tile.tokens,
            KEYS=KEYS, **self._constants, num_stages=tile.stages,
        )  # fmt: skip

    def _top_k(self, rows: ScoreRows, blocks: Tensor | None, chosen: TopK) -> None:
        spec = self.spec
        launch(
            top_k, (len(rows.scores),), self.target, *rows.arguments, blocks, *chosen.lists, chosen.blocks,
            PAGE_ROWS=spec.page_rows, TOP_K=spec.top_k, TOP_BLOCKS=spec.top_blocks, STEP=self.ranked_at_once,
            RATIO=spec.ratio, BLOCK=spec.block, LISTED=spec.top_blocks * spec.narrowed, num_warps=16,
        )  # fmt: skip


class CudaIndexer(TritonIndexer):
    """The top-k is a radix select in CUDA."""

    name = "cuda"

    def __init__(self, spec: IndexerSpec, target: Target) -> None:
        super().__init__(spec, target)
        spare = 8192 if target.fits_large_tiles else 4096
        # A lone row is quickest with a whole SM. Many rows hide each other's barriers in smaller blocks.
        self.few_rows, self.many_rows = self.radix_select(1024, 1, spare), self.radix_select(256, 4, 2048)

    @classmethod
    def refusal(cls, spec: IndexerSpec, target: Target) -> str | None:
        if spec.block % 4 or spec.block > ROW_MULTIPLE // 8 or max(spec.top_k, spec.top_blocks) > 4096:
            return "needs blocks of 4 to 32 entries, and lists of at most 4,096"
        return cuda_refusal(target) or super().refusal(spec, target)

    def radix_select(self, threads: int, resident: int, spare: int) -> CudaKernel:
        """`spare` is the room in shared memory for scores that may win but do not."""
        spec = self.spec
        named = spec.top_blocks * spec.names_blocks
        most_ids = max(spec.top_k, named)
        capacity = triton.cdiv(most_ids + spare, 8) * 8
        return shared_kernel(
            "ops/attention/indexer/top_k.cu", TOP_K=spec.top_k, TOP_BLOCKS=named, BLOCK=spec.block or 4,
            LISTED=spec.top_blocks * spec.narrowed, RATIO=spec.ratio, PAGE_ROWS=spec.page_rows,
            CAPACITY=capacity, THREADS=threads, RESIDENT=resident, CAPABILITY=self.target.capability,
            SHARED_BYTES=4 * (2 * capacity + most_ids + 2048 + 128),
        )  # fmt: skip

    def _dense_entries(self, run: int) -> int:
        """Scoring a key for a whole tile of tokens costs about twice as much as gathering it for one."""
        return min(run, self.shared_tile.tokens) // 2 * self.spec.top_blocks * self.spec.block

    def _top_k(self, rows: ScoreRows, blocks: Tensor | None, chosen: TopK) -> None:
        spec, (tokens, width) = self.spec, rows.scores.shape
        peaks = None
        if spec.names_blocks:
            peaks = torch.empty(tokens, width // spec.block, device=rows.scores.device)
        kernel = self.few_rows if tokens <= 2 * self.target.num_sms else self.many_rows
        kernel(
            (tokens, 1 + spec.names_blocks), *rows.arguments, blocks, rows.dense, peaks, *chosen.lists,
            chosen.blocks,
        )  # fmt: skip


class HopperIndexer(CudaIndexer):
    """The scores of DeepSeek's FP8 heads come from wgmma."""

    name = "hopper"

    def __init__(self, spec: IndexerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.shared_tile = self._tile_of(columns=256)

    @classmethod
    def refusal(cls, spec: IndexerSpec, target: Target) -> str | None:
        fp8 = spec.query_format and target.quantize_activations and spec.format == FORMATS["index-fp8"]
        if not fp8 or spec.heads not in (32, 64):
            return "needs FP8 queries and keys, and 32 or 64 heads"
        return hopper_refusal(target) or super().refusal(spec, target)

    def _launch_scores(
        self, tile: ScoreTile, grid: tuple[int, int], tokens: tuple[Argument, ...], queries: Activations,
        weights: Tensor, cache: LatentCache,
    ) -> None:  # fmt: skip
        assert isinstance(queries, Fp8Activations)
        heads = self.spec.heads
        kernel = shared_kernel(
            "ops/attention/indexer/fp8_scores.cu", HEADS=heads, TOKENS=tile.tokens, PAGE_ROWS=cache.page_rows,
            **self._constants, THREADS=128, RESIDENT={1: 4, 2: 3}.get(tile.tokens, 2),
            SHARED_BYTES=tile.tokens * heads * cache.format.channels,
        )  # fmt: skip
        kernel(
            grid, *tokens, queries.values, queries.scales, weights, weights.stride(0), cache.pages,
            cache.pages.stride(0),
        )  # fmt: skip
