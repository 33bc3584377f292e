# mypy: allow-untyped-defs
"""Attention for a few queries a sequence: its context is split over blocks, whose results are then merged."""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.gqa.triton_tiles import (
    NO_SCORE,
    attend_range,
    first_visible,
    start_softmax,
)
from moeserve_kernels.runtime.triton_common import pdl_wait, store_rows

# A sequence far longer than its neighbours takes spare splits rather than holding up the step.
LONG_SPLIT = tl.constexpr(2048)


@triton.jit
def _cut(length, width, wanted, splits, LOCAL: tl.constexpr, KEYS: tl.constexpr):
    """The first key, and the keys in each split."""
    begin = first_visible(tl.maximum(length - width, 0), LOCAL) // KEYS * KEYS
    span = length - begin
    size = tl.minimum(tl.cdiv(span, wanted), tl.maximum(tl.cdiv(span, splits), LONG_SPLIT))
    return begin, tl.maximum(tl.cdiv(size, KEYS), 1) * KEYS


@triton.jit(do_not_specialize=["page_table", "table_stride", "slots", "lengths", "width", "wanted"])
def decode(
    queries, cache, page_table, table_stride, slots, lengths, width, wanted, partial, log_totals, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, LOCAL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    SHARING: tl.constexpr = HEADS // KV_HEADS
    sequence, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(2), tl.num_programs(2)
    # The batch was described before the append kernel started, so it may be read early.
    length = tl.load(lengths + sequence)
    pages = page_table + tl.load(slots + sequence).to(tl.int64) * table_stride
    pdl_wait(PDL)
    begin, size = _cut(length, width, wanted, splits, LOCAL, KEYS)
    begin += split * size
    if begin >= length:
        return

    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = rows < width * SHARING
    heads = ((sequence * width + rows // SHARING) * HEADS + kv_head * SHARING + rows % SHARING).to(tl.int64)
    channels = tl.arange(0, DIM)[None, :]
    q = tl.load(queries + heads[:, None] * DIM + channels, live[:, None], 0.0)
    mixed, total, peak = attend_range(
        start_softmax(ROWS, DIM), q, length - width + rows // SHARING, cache + kv_head * PAGE * DIM, pages,
        begin, tl.minimum(begin + size, length), scale, KV_HEADS, PAGE, LOCAL, KEYS, True,
    )  # fmt: skip
    total = tl.maximum(total, 1e-30)
    results = heads * splits + split
    tl.store(partial + results[:, None] * DIM + channels, mixed * (1 / total)[:, None], live[:, None])
    tl.store(log_totals + results, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["lengths", "width", "wanted", "splits"])
def merge(
    partial, log_totals, lengths, width, wanted, splits, output, v_scale, HEADS: tl.constexpr,
    DIM: tl.constexpr, LOCAL: tl.constexpr, KEYS: tl.constexpr, SPLITS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(lengths + token // width)
    begin, size = _cut(length, width, wanted, splits, LOCAL, KEYS)
    pdl_wait(PDL)
    indices = tl.arange(0, SPLITS)[:, None]
    used = begin + indices * size < length
    results = (token.to(tl.int64) * HEADS + head) * splits + indices
    scores = tl.load(log_totals + results, used, NO_SCORE)
    parts = tl.load(partial + results * DIM + tl.arange(0, DIM)[None, :], used, 0.0)
    weights = tl.exp2(scores - tl.max(scores))
    result = tl.sum(parts * weights, axis=0, keep_dims=True) * (v_scale / tl.sum(weights))
    rows = token + tl.arange(0, 1)
    store_rows(result, output, rows, rows >= 0, head * DIM, HEADS * DIM, GROUP, POWER_OF_TWO)
