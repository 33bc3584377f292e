# mypy: allow-untyped-defs
"""Widens a quantised cache once for a step's prompts, whose tokens would each widen hundreds of its rows.

The chunks' pages go into a BF16 workspace, and their lists are rewritten to point there. Both kernels are
bound by memory, and move far less of it than the attention that follows.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import LatentCache, plain_format
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.formats.triton_latent_cache import PageLayout, load_rows, load_tails
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

MOST_ROWS = 1 << 18  # it bounds the workspace
# A graph with a long prompt must be able to widen, so it leaves the longest contexts to eager steps.
GRAPH_LIMIT = GraphLimit(chunk_tokens=256, cached_tokens=MOST_ROWS // 2)
ROWS, COLUMNS = 32, 512  # of a program that widens, and of one that rewrites lists


def worth_widening(chunks: Chunks, rows: int, target: Target) -> bool:
    """`rows` is how many the workspace would have. Fewer tokens than SMs do not repay the launches."""
    return len(chunks.tokens) >= target.num_sms and rows <= MOST_ROWS and not target.deterministic


def _workspace_pages(batch: PagedBatch, page_size: int, pool_pages: int) -> tuple[Tensor, Tensor]:
    """The pool's page for each of the workspace's, with 0 for those to spare, and the way back.

    A page that two sequences share is there twice, and either copy will do.
    """
    chunks, table = batch.chunks, batch.page_table
    assert chunks is not None
    counts = (chunks.lengths + (page_size - 1)) // page_size
    ends = counts.cumsum(dim=0, dtype=torch.int32)
    places = torch.arange(
        chunks.total_context // page_size + len(counts), dtype=torch.int32, device=ends.device
    )
    sequences = torch.searchsorted(ends[:-1], places, right=True)
    columns = (places - (ends - counts)[sequences]).clamp(max=table.shape[1] - 1)
    sources = table[chunks.slots[sequences], columns] * (places < ends[-1])
    return sources, places.new_zeros(pool_pages).scatter_(0, sources.long(), places)


def widen_cache(cache: LatentCache, sources: Tensor | None, target: Target) -> LatentCache:
    """BF16 copies of the pages in `sources`, or of all, as a cache of the same rows with one to a page."""
    format = cache.format
    rows = len(cache.pages if sources is None else sources) * cache.page_rows
    wide = torch.empty(rows, format.channels, dtype=torch.bfloat16, device=cache.pages.device)
    width = 1 << format.channels.bit_length() - 1
    launch(
        _widen, (triton.cdiv(rows, ROWS),), target, cache.pages, sources, wide, rows,
        PAGE=PageLayout.of(cache), WIDTH=width, ROWS=ROWS, num_warps=8,
    )  # fmt: skip
    return LatentCache(
        wide.view(torch.uint8), plain_format(torch.bfloat16, width, format.channels - width), 1
    )


def widen_keys(keys: Keys, batch: PagedBatch, page_size: int, target: Target) -> Keys:
    """The same keys as lists of BF16 rows. They are the chunks', and their main cache is a paged pool."""
    cache, tokens, chunks = keys.cache, len(keys.index if keys.slots is None else keys.slots), batch.chunks
    assert chunks is not None and keys.counts is not None and keys.width == 1
    sources, places = batch.plan(_workspace_pages, page_size, len(cache.pages))
    longest = min(chunks.max_context, chunks.total_context) * cache.page_rows // page_size
    lists = keys.index.new_empty(tokens, keys.index.shape[1] if keys.slots is None else max(longest, 1))
    launch(
        _relist, (tokens, triton.cdiv(lists.shape[1], COLUMNS)), target, keys.index, keys.index.stride(0),
        keys.counts, keys.slots, places, lists, lists.shape[1], PAGE_ROWS=cache.page_rows, COLUMNS=COLUMNS,
    )  # fmt: skip
    return replace(keys, cache=widen_cache(cache, sources, target), index=lists, slots=None)


@triton.jit(do_not_specialize=["count"])
def _widen(
    pages, sources, wide, count, PAGE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    CHANNELS: tl.constexpr = PAGE.format.channels
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, live = place, place < count
    if sources is not None:
        page = tl.load(sources + place // PAGE.rows, live, 0)
        rows, live = page * PAGE.rows + place % PAGE.rows, page > 0
    if tl.max(live.to(tl.int32)) == 0:  # most of a graph's workspace is to spare
        return
    rows, own = tl.where(live, rows, -1), wide + place[:, None].to(tl.int64) * CHANNELS
    tl.store(own + tl.arange(0, WIDTH)[None, :], load_rows(pages, rows, PAGE, WIDTH), live[:, None])
    if CHANNELS > WIDTH:
        tl.store(own + tl.arange(WIDTH, CHANNELS)[None, :], load_tails(pages, rows, PAGE), live[:, None])


@triton.jit(do_not_specialize=["index", "index_stride", "counts", "slots", "width"])
def _relist(
    index, index_stride, counts, slots, places, lists, width, PAGE_ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < tl.minimum(tl.load(counts + token), width)
    if slots is not None:
        own_pages = index + tl.load(slots + token).to(tl.int64) * index_stride
        rows = tl.load(own_pages + column // PAGE_ROWS, live, -1) * PAGE_ROWS + column % PAGE_ROWS
    else:
        rows = tl.load(index + token * index_stride + column, live, -1)
    moved = tl.load(places + rows // PAGE_ROWS, rows >= 0, 0) * PAGE_ROWS + rows % PAGE_ROWS
    tl.store(lists + token * width + column, tl.where(rows >= 0, moved, -1), live)
