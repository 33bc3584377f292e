# mypy: allow-untyped-defs
"""Attention in which every head reads the same cached rows, found through pages or through lists."""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.triton_latent_cache import PageLayout, load_rows, load_tails
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.triton_split_kv import (
    SplitKv,
    merge_parts,
    plan_split,
    program_tokens,
    token_output,
    token_share,
)
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

LOG2_E = tl.constexpr(math.log2(math.e))
# Stands for the peak of no scores: unlike minus infinity, it can be subtracted from itself.
NO_PEAK = tl.constexpr(-1e30)
# In deterministic mode every token has room for parts of its own, which this bounds.
FIXED_TOKENS_AT_ONCE = 256
VARYING = ["sinks", "totals", "index", "index_stride", "extra_index", "extra_stride", "extra_width", "heads"]


@dataclass(frozen=True)
class Attender:
    """A kernel with the arguments of `_attend`, and its tiles."""

    kernel: Any
    heads: int
    keys: int
    resident: int  # programs that share a multiprocessor
    options: dict[str, int]

    def plan(
        self, keys: Keys, first_token: int, output: Tensor, target: Target, early: bool = False
    ) -> SplitKv:
        programs = max(self.resident * target.num_sms // triton.cdiv(output.shape[1], self.heads), 1)
        return plan_split(keys, first_token, output, programs, self.keys, target, early)

    def __call__(
        self, queries: Tensor, keys: Keys, scale: float, output: Tensor, totals: Tensor, target: Target,
        sinks: Tensor | None = None, first_token: int = 0, planned: SplitKv | None = None,
    ) -> None:  # fmt: skip
        """Fill `output` [tokens, heads, value_dim] and the log-sum-exps `totals`. All are contiguous."""
        step = FIXED_TOKENS_AT_ONCE if target.deterministic else max(len(queries), 1)
        _, heads, value_dim = output.shape
        head_tiles, extra = triton.cdiv(heads, self.heads), keys.extra_cache
        for start in range(0, len(queries), step):
            some = slice(start, start + step)
            split = planned or self.plan(keys, first_token + start, output[some], target)
            extra_index = None if keys.extra_index is None else keys.extra_index[first_token + start :]
            launch(
                self.kernel, (head_tiles, split.programs), target, queries[some], sinks, output[some],
                totals[some], split.parts, split.part_totals, split.by_token, split.by_program,
                keys.cache.pages, keys.index, keys.index.stride(0), extra.pages if extra else None,
                extra_index, 0 if extra_index is None else extra_index.stride(0), keys.extra_width, heads,
                scale * LOG2_E.value, PAGE=PageLayout.of(keys.cache),
                EXTRA=PageLayout.of(extra) if extra else None, PAGED=keys.slots is not None, VALUE=value_dim,
                HEADS=self.heads, TILE=self.keys, **self.options,
            )  # fmt: skip
            merge_parts(split, output[some], totals[some], target)


def triton_attender(heads: int, target: Target) -> Attender:
    if target.capability == 90 and heads > 32:
        return Attender(_attend, 64, 64, 1, {"num_warps": 8, "num_stages": 3})
    if target.capability in (90, 100):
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
def softmax_step(scores, peak, mass):
    """Take in a tile of base-2 scores. Gives their weights, the decay of earlier sums, and the state."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights.to(tl.bfloat16), decay, new_peak, mass * decay + tl.sum(weights, axis=1)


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
        scores = tl.where(rows[None, :] >= 0, scores * scale, float("-inf"))
        weights, decay, peak, mass = softmax_step(scores, peak, mass)
        mixed = tl.dot(weights, values, mixed * decay[:, None])
    return peak, mass, mixed


@triton.jit(do_not_specialize=VARYING)
def _attend(
    queries, sinks, output, totals, parts, part_totals, by_token, by_program, pages, index, index_stride,
    extra_pages, extra_index, extra_stride, extra_width, heads, scale, PAGE: tl.constexpr,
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
        own = queries + (tl.cast(token, tl.int64) * heads + head[:, None]) * CHANNELS
        query = tl.load(own + columns, live[:, None], 0.0)
        query_tail = query
        if CHANNELS > VALUE:
            query_tail = tl.load(own + VALUE + tl.arange(0, CHANNELS - VALUE)[None, :], live[:, None], 0.0)
        peak, mass = start_softmax(sinks, head, live & opens, tl.zeros((HEADS,), tl.float32))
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
        mixed *= tl.where(mass == 0, 0.0, 1 / mass)[:, None]
        tl.store(result + head[:, None] * VALUE + columns, mixed.to(tl.bfloat16), live[:, None])
        tl.store(total + head, (peak + tl.log2(mass)) * (1 / LOG2_E), live)


@triton.jit
def start_softmax(sinks, head, has_sink, zeros):
    """The peak and the mass before any key. A sink is a score that has no value."""
    peak, mass = zeros + NO_PEAK, zeros
    if sinks is not None:
        sink = tl.load(sinks + head, has_sink, float("-inf")) * LOG2_E
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)
    return peak, mass
