# mypy: allow-untyped-defs
"""What the Triton GQA kernels share: FlashAttention's loop over tiles of paged keys, and the epilogue."""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.common.triton_softmax import softmax_step, start_softmax
from moeserve_kernels.runtime.triton_common import store_rows


@triton.jit
def first_visible(positions, LOCAL: tl.constexpr):
    return positions - positions % LOCAL if LOCAL else tl.zeros_like(positions)


@triton.jit
def start_rows(ROWS: tl.constexpr, DIM: tl.constexpr):
    """Each row's weighted sum of values, and its softmax's peak and total."""
    peak, total = start_softmax(tl.zeros((ROWS,), tl.float32))
    return tl.zeros((ROWS, DIM), tl.float32), peak, total


@triton.jit
def take_tile(state, scores, values, scale, DTYPE: tl.constexpr):
    mixed, peak, total = state
    weights, rescale, peak, total = softmax_step(scores, scale, peak, total, DTYPE)
    return tl.dot(weights, values.to(DTYPE), mixed * rescale[:, None]), peak, total


@triton.jit
def attend_range(
    state, q, positions, head_cache, pages, begin, end, scale, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    LOCAL: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys [begin, end) into `state`. `scale` gives base-2 scores; `begin` is a multiple of KEYS.

    Without MASKED, every row must see every key, and the range must be whole tiles.
    """
    DIM: tl.constexpr = q.shape[1]
    HALF_PAGE: tl.constexpr = KV_HEADS * PAGE * DIM
    lanes = tl.arange(0, KEYS)
    within = (lanes % PAGE)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    for first in range(begin, end, KEYS):
        keys = first + lanes
        if PAGE >= KEYS:
            page = tl.load(pages + first // PAGE).to(tl.int64)
            tile = head_cache + (page * (2 * HALF_PAGE) + first % PAGE * DIM) + within
        else:
            page = tl.load(pages + keys // PAGE, keys < end, 0).to(tl.int64)
            tile = head_cache + page[:, None] * (2 * HALF_PAGE) + within
        # Unwritten rows may hold NaN, which a zero weight would not remove.
        k = tl.load(tile, (keys < end)[:, None], 0.0) if MASKED else tl.load(tile)
        v = tl.load(tile + HALF_PAGE, (keys < end)[:, None], 0.0) if MASKED else tl.load(tile + HALF_PAGE)
        scores = tl.dot(q, k.to(q.dtype).T)
        if MASKED:
            seen = keys[None, :] <= positions[:, None]
            if LOCAL:
                seen &= keys[None, :] >= first_visible(positions, LOCAL)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        state = take_tile(state, scores, v, scale, q.dtype)
    return state


@triton.jit
def store_heads(
    x, gates, gate_stride, output, tokens, heads, live, HEADS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Gate, quantise and store float32 [rows, channels], whose rows are these tokens' heads."""
    DIM: tl.constexpr = x.shape[1]
    if gates is not None:
        own = gates + (tokens.to(tl.int64) * gate_stride + heads * DIM)[:, None] + tl.arange(0, DIM)[None, :]
        x *= tl.sigmoid(tl.load(own, live[:, None], 0.0).to(tl.float32))
    store_rows(x, output, tokens, live, heads[:, None] * DIM, HEADS * DIM, GROUP, POWER_OF_TWO)
