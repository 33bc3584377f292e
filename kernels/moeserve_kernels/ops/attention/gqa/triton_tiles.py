# mypy: allow-untyped-defs
"""The online softmax over tiles of paged keys, which prefill and decode share."""

import triton
import triton.language as tl

# Finite, so that a row which has seen no key yet stays at zero weight and never meets inf - inf.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def first_visible(positions, LOCAL: tl.constexpr):
    return positions - positions % LOCAL if LOCAL else tl.zeros_like(positions)


@triton.jit
def start_softmax(ROWS: tl.constexpr, DIM: tl.constexpr):
    """The weighted sum of values, the sum of weights, and the highest score, for each row."""
    return (
        tl.zeros((ROWS, DIM), tl.float32),
        tl.zeros((ROWS,), tl.float32),
        tl.full((ROWS,), NO_SCORE, tl.float32),
    )


@triton.jit
def attend_range(
    state, q, positions, head_cache, pages, begin, end, scale, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    LOCAL: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold keys [begin, end) into `state`. `scale` gives base-2 scores; `begin` is a multiple of KEYS.

    Without MASKED, every row must see every key, and the range must be whole tiles.
    """
    mixed, total, peak = state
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
        scores = tl.dot(q, _widen(k).T)
        if MASKED:
            seen = keys[None, :] <= positions[:, None]
            if LOCAL:
                seen &= keys[None, :] >= first_visible(positions, LOCAL)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
        fade = tl.exp2(peak - new_peak)
        total = tl.fma(total, fade, tl.sum(weights, axis=1))
        mixed = tl.dot(weights.to(q.dtype), _widen(v), mixed * fade[:, None])
        peak = new_peak
    return mixed, total, peak


@triton.jit
def _widen(x):
    """FP8 reaches BF16 fastest by way of FP16."""
    return x if x.dtype == tl.bfloat16 else x.to(tl.float16).to(tl.float32).to(tl.bfloat16)
