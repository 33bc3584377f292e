# mypy: allow-untyped-defs
"""MLA in MQA mode for any card: every head reads the same cached rows, found through pages or lists.

A program takes 16 or 64 heads through its split-KV share of the tokens' tiles, with an online softmax. With
64 heads it is bound by the tensor cores, and with fewer by reading and widening the rows.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.triton_latent_cache import PageLayout, load_rows, load_tails
from moeserve_kernels.ops.attention.common.triton_softmax import (
    LOG2_E,
    finish_softmax,
    softmax_step,
    start_softmax,
)
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.triton_split_kv import (
    merge_parts,
    plan_split,
    program_tokens,
    token_output,
    token_share,
)
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

# In deterministic mode every token has room for parts of its own, which this bounds.
FIXED_TOKENS_AT_ONCE = 256
VARYING = [
    "sinks",
    "totals",
    "index",
    "index_stride",
    "extra_index",
    "extra_stride",
    "extra_width",
    "heads",
]


@dataclass(frozen=True)
class Attender:
    """A kernel with the arguments of `_attend`, and its tiles."""

    kernel: Any
    heads: int
    keys: int
    resident: int  # programs that share an SM
    options: dict[str, int]

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Tensor, totals: Tensor, target: Target,
        sinks: Tensor | None = None, first_token: int = 0,
    ) -> None:  # fmt: skip
        """Fill `output` [tokens, heads, value_dim] and the log-sum-exps `totals`. Both are contiguous."""
        step = FIXED_TOKENS_AT_ONCE if target.deterministic else max(len(queries), 1)
        _, heads, value_dim = output.shape
        head_tiles, extra = triton.cdiv(heads, self.heads), keys.extra_cache
        programs = max(self.resident * target.num_sms // head_tiles, 1)
        for start in range(0, len(queries), step):
            some, first = slice(start, start + step), first_token + start
            split = plan_split(keys, range(first, first + len(queries[some])), programs, self.keys, target)
            # A program may cut its first token and its last.
            parts = output.new_empty(2 * split.programs, heads, value_dim)
            part_totals = totals.new_empty(2 * split.programs, heads)
            extra_index = None if keys.extra_index is None else keys.extra_index[first:]
            launch(
                self.kernel, (head_tiles, split.programs), target, queries[some], queries.stride(0), sinks,
                output[some], totals[some], parts, part_totals, split.by_token, split.by_program,
                keys.cache.pages, keys.index, keys.index.stride(0), extra.pages if extra else None,
                extra_index, 0 if extra_index is None else extra_index.stride(0), keys.extra_width, heads,
                scale * LOG2_E.value, PAGE=PageLayout.of(keys.cache),
                EXTRA=PageLayout.of(extra) if extra else None, PAGED=keys.slots is not None, VALUE=value_dim,
                HEADS=self.heads, TILE=self.keys, **self.options,
            )  # fmt: skip
            merge_parts(split, parts, part_totals, output[some], totals[some], target)


def triton_attender(heads: int, target: Target) -> Attender:
    if target.capability == 90 and heads > 32:
        return Attender(_attend, 64, 64, 1, {"num_warps": 8, "num_stages": 3})
    if target.fits_large_tiles:
        return Attender(_attend, 16, 32, 2, {"num_warps": 4, "num_stages": 3})
    return Attender(_attend, 16, 16, 1, {"num_warps": 4, "num_stages": 3})


@triton.jit
def find_rows(index, keys, count, PAGE: tl.constexpr, PAGED: tl.constexpr):
    """The cache rows of a token's `keys`, negative where there is none."""
    if PAGED:
        rows = tl.load(index + keys // PAGE.rows, keys < count, -1) * PAGE.rows + keys % PAGE.rows
    else:
        rows = tl.load(index + keys, keys < count, -1)
    return rows


@triton.jit
def _walk(
    state, query, query_tail, pages, index, first_tile, end_tile, count, scale, PAGE: tl.constexpr,
    PAGED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    peak, mass, mixed = state
    for tile in range(first_tile, end_tile):
        rows = find_rows(index, tile * TILE + tl.arange(0, TILE), count, PAGE, PAGED)
        values = load_rows(pages, rows, PAGE, query.shape[1])
        scores = tl.dot(query, values.T)
        if PAGE.format.channels > query.shape[1]:
            scores = tl.dot(query_tail, load_tails(pages, rows, PAGE).T, scores)
        scores = tl.where(rows[None, :] >= 0, scores, float("-inf"))
        weights, decay, peak, mass = softmax_step(scores, scale, peak, mass)
        mixed = tl.dot(weights, values, mixed * decay[:, None])
    return peak, mass, mixed


@triton.jit(do_not_specialize=VARYING)
def _attend(
    queries, query_stride, sinks, output, totals, parts, part_totals, by_token, by_program, pages, index,
    index_stride, extra_pages, extra_index, extra_stride, extra_width, heads, scale, PAGE: tl.constexpr,
    EXTRA: tl.constexpr, PAGED: tl.constexpr, VALUE: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    CHANNELS: tl.constexpr = PAGE.format.channels
    head, columns = tl.program_id(0) * HEADS + tl.arange(0, HEADS), tl.arange(0, VALUE)[None, :]
    live = head < heads
    extra_tiles = tl.cdiv(extra_width, TILE)
    first_token, end_token = program_tokens(by_program)
    for token in range(first_token, end_token):
        first, end, count, row = token_share(by_token, by_program, token, extra_tiles, TILE)
        result, total, opens = token_output(by_token, token, heads, output, totals, parts, part_totals, VALUE)
        own = queries + tl.cast(token, tl.int64) * query_stride + head[:, None] * CHANNELS
        query = tl.load(own + columns, live[:, None], 0.0)
        query_tail = query
        if CHANNELS > VALUE:
            query_tail = tl.load(own + VALUE + tl.arange(0, CHANNELS - VALUE)[None, :], live[:, None], 0.0)
        sink = None if sinks is None else tl.load(sinks + head, live & opens, float("-inf"))
        peak, mass = start_softmax(tl.zeros((HEADS,), tl.float32), sink)
        state = peak, mass, tl.zeros((HEADS, VALUE), tl.float32)
        if extra_pages is not None:
            state = _walk(
                state, query, query_tail, extra_pages, extra_index + tl.cast(token, tl.int64) * extra_stride,
                first, tl.minimum(end, extra_tiles), extra_width, scale, EXTRA, False, TILE,
            )  # fmt: skip
        peak, mass, mixed = _walk(
            state, query, query_tail, pages, index + row * index_stride, tl.maximum(first - extra_tiles, 0),
            end - extra_tiles, count, scale, PAGE, PAGED, TILE,
        )  # fmt: skip
        factor, lse = finish_softmax(peak, mass)
        mixed *= factor[:, None]
        tl.store(result + head[:, None] * VALUE + columns, mixed.to(tl.bfloat16), live[:, None])
        tl.store(total + head, lse, live)
