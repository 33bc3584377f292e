# mypy: allow-untyped-defs
"""The indexer in Triton: paged scores for a bounded slice of the tokens, then each token's best."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.triton_latent_cache import PageLayout, format_refusal, load_rows, powers_of_two
from moeserve_kernels.ops.attention.indexer.reference import Indexer, IndexerSpec, TopK
from moeserve_kernels.ops.attention.indexer.triton_top_k import COUNT_BITS, pick_best
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

KEYS = 64
# Tokens of a prompt share their keys, so a program scores up to this many heads' worth of them together.
HEADS_TOGETHER = 128
VARYING = ["page_table", "table_stride", "slots", "positions", "first"]


class TritonIndexer(TritonKernel[IndexerSpec], Indexer):
    def __init__(self, spec: IndexerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.scores_at_once = 1 << 26
        self.ranked_at_once = 4096

    @classmethod
    def refusal(cls, spec: IndexerSpec, target: Target) -> str | None:
        if spec.block & (spec.block - 1):
            return "needs blocks of a power of two"
        if spec.max_positions // spec.ratio >= 2**COUNT_BITS.value:
            return "needs a shorter context"
        return (
            super().refusal(spec, target)
            or powers_of_two(spec.format.channels)
            or format_refusal(spec.format)
        )

    def __call__(
        self, queries: Tensor, weights: Tensor, pages: Tensor, batch: PagedBatch, slots: Tensor,
        blocks: Tensor | None = None,
    ) -> TopK:  # fmt: skip
        spec, tokens = self.spec, len(slots)
        lists = RowLists(slots.new_empty(tokens, spec.top_k), slots.new_empty(tokens))
        named = slots.new_empty(tokens, spec.top_blocks) if spec.names_blocks else None
        widest = self._width(spec.max_positions)
        scores = weights.new_empty(max(min(tokens * widest, self.scores_at_once), widest))
        heads = max(triton.next_power_of_2(spec.heads), 16)
        decoded = batch.decodes.num_tokens if batch.decodes else 0
        runs = [(range(decoded), widest, 1)]
        if batch.chunks:
            together = 1 if spec.narrowed or self.target.deterministic else max(HEADS_TOGETHER // heads, 1)
            width = self._width(batch.chunks.max_context)
            runs.append((range(decoded, tokens), width, together))
        shared = {"RATIO": spec.ratio, "BLOCK": spec.block, "LISTED": spec.top_blocks * spec.narrowed}
        for run, width, together in runs:
            for first in run[:: len(scores) // width]:
                end = min(first + len(scores) // width, run.stop)
                where = (
                    batch.page_table,
                    batch.page_table.stride(0),
                    slots,
                    batch.positions,
                    blocks,
                    width,
                    first,
                )
                groups = triton.cdiv(end - first, together)
                splits = min(triton.cdiv(8 * self.target.num_sms, groups), width // KEYS)
                launch(
                    _score, (groups, splits), self.target, scores, *where, end, queries, queries.stride(0),
                    weights, weights.stride(0), pages,
                    PAGE=PageLayout.of(LatentCache(pages, spec.format, spec.page_rows)), HEADS=spec.heads,
                    HEAD_BLOCK=heads, TOKENS=together, KEYS=KEYS, **shared, num_stages=3,
                )  # fmt: skip
                launch(
                    _choose, (end - first,), self.target, scores, *where, *lists, named,
                    PAGE_ROWS=spec.page_rows, TOP_K=spec.top_k, TOP_BLOCKS=spec.top_blocks,
                    STEP=self.ranked_at_once, **shared, num_warps=16,
                )  # fmt: skip
        return TopK(lists, named)

    def _width(self, positions: int) -> int:
        """Room for the scores of a sequence this long."""
        entries = positions // self.spec.ratio
        if self.spec.narrowed:
            entries = min(entries, self.spec.top_blocks * self.spec.block)
        return triton.cdiv(max(entries, 1), KEYS) * KEYS


@triton.jit
def _visible(slot, position, RATIO: tl.constexpr):
    return tl.where(slot == 0, 0, (position + 1) // RATIO)


@triton.jit
def _candidates(visible, BLOCK: tl.constexpr, LISTED: tl.constexpr):
    """How many entries a token chooses from. The last block in its list is the newest, and may be partial."""
    if LISTED:
        visible -= tl.maximum(tl.cdiv(visible, BLOCK) - LISTED, 0) * BLOCK
    return visible


@triton.jit
def _rows(own_pages, own_blocks, candidates, live, PAGE_ROWS: tl.constexpr, BLOCK: tl.constexpr):
    entries = candidates
    if own_blocks is not None:
        entries = tl.load(own_blocks + candidates // BLOCK, live, 0) * BLOCK + candidates % BLOCK
    pages = tl.load(own_pages + entries // PAGE_ROWS, live, 0)
    return tl.where(live, pages * PAGE_ROWS + entries % PAGE_ROWS, -1)


@triton.jit(do_not_specialize=[*VARYING, "end", "weights", "weight_stride"])
def _score(
    scores, page_table, table_stride, slots, positions, blocks, width, first, end, queries, query_stride,
    weights, weight_stride, pages, PAGE: tl.constexpr, HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, RATIO: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    DIM: tl.constexpr = PAGE.format.channels
    PAGE_ROWS: tl.constexpr = PAGE.rows
    base = first + tl.program_id(0).to(tl.int64) * TOKENS
    token = base + tl.arange(0, TOKENS)
    token_slots = tl.load(slots + token, token < end, 0)
    counts = _candidates(
        _visible(token_slots, tl.load(positions + token, token < end, 0), RATIO), BLOCK, LISTED
    )
    if tl.program_id(1) * KEYS >= tl.max(counts):
        return
    lane = tl.arange(0, TOKENS * HEAD_BLOCK)
    owner, head = base + lane // HEAD_BLOCK, lane % HEAD_BLOCK
    live = (owner < end) & (head < HEADS)
    query = tl.load(
        queries + (owner * query_stride + head * DIM)[:, None] + tl.arange(0, DIM), live[:, None], 0.0
    )
    weight = tl.load(weights + owner * weight_stride + head, live, 0.0)
    own_blocks = None if blocks is None else blocks + base * LISTED
    previous = 0
    for index in range(TOKENS):  # once for each sequence among the tokens
        slot = tl.load(slots + base + index, base + index < end, 0)
        count = tl.max(tl.where((token_slots == slot) & (slot != previous), counts, 0))
        previous = slot
        own_pages = page_table + slot.to(tl.int64) * table_stride
        for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            keys = start + tl.arange(0, KEYS)
            rows = _rows(own_pages, own_blocks, keys, keys < count, PAGE_ROWS, BLOCK)
            by_head = tl.maximum(tl.dot(load_rows(pages, rows, PAGE, DIM), query.T), 0.0) * weight[None, :]
            totals = tl.sum(by_head.reshape(KEYS, TOKENS, HEAD_BLOCK), axis=2)
            # A sequence that has gone to NaN must still choose rows of its own.
            totals = tl.where(
                keys[:, None] < counts[None, :], tl.where(totals == totals, totals, 0.0), float("nan")
            )
            tl.store(
                scores + (token - first)[None, :] * width + keys[:, None],
                totals,
                (token_slots == slot)[None, :],
            )


@triton.jit(do_not_specialize=VARYING)
def _choose(
    scores, page_table, table_stride, slots, positions, blocks, width, first, rows, counts, named,
    PAGE_ROWS: tl.constexpr, TOP_K: tl.constexpr, TOP_BLOCKS: tl.constexpr, STEP: tl.constexpr,
    RATIO: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = first + tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    count = _candidates(_visible(slot, tl.load(positions + token), RATIO), BLOCK, LISTED)
    own_scores, own_rows = scores + tl.program_id(0).to(tl.int64) * width, rows + token * TOP_K
    if named is not None:
        pick_best(
            own_scores, tl.cdiv(count, BLOCK), named + token * TOP_BLOCKS, TOP_BLOCKS, BLOCK, STEP // BLOCK
        )
    # The picks wait in the list itself, and are then replaced by their rows.
    kept = pick_best(own_scores, count, own_rows, TOP_K, 0, STEP)
    tl.store(counts + token, kept)
    own_pages = page_table + slot.to(tl.int64) * table_stride
    own_blocks = None if blocks is None else blocks + token * LISTED
    tl.debug_barrier()
    for base in range(0, kept, STEP):
        places = base + tl.arange(0, STEP)
        picks = tl.load(own_rows + places, places < kept, 0)
        tl.store(
            own_rows + places,
            _rows(own_pages, own_blocks, picks, places < kept, PAGE_ROWS, BLOCK),
            places < kept,
        )
