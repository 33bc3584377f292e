# mypy: allow-untyped-defs
"""Split-KV decode attention in Triton (flash-decoding), for a few queries a sequence.

A program takes one split of a key head's context, for 16 query rows, and a second launch merges the splits.
Memory bandwidth bounds it, or with few tokens latency.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.common.triton_softmax import finish_softmax, merge_splits
from moeserve_kernels.ops.attention.gqa.triton_tiles import (
    attend_range,
    first_visible,
    start_rows,
    store_heads,
)
from moeserve_kernels.runtime.triton_common import pdl_wait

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
    queries, cache, page_table, table_stride, slots, lengths, width, wanted, partial, lses, scale,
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
    state = attend_range(
        start_rows(ROWS, DIM), q, length - width + rows // SHARING, cache + kv_head * PAGE * DIM, pages,
        begin, tl.minimum(begin + size, length), scale, KV_HEADS, PAGE, LOCAL, KEYS, True,
    )  # fmt: skip
    store_split(state, partial, lses, heads * splits + split, live)


@triton.jit
def store_split(state, partial, lses, rows, live):
    mixed, peak, total = state
    factor, lse = finish_softmax(peak, total)
    channels = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(partial + rows[:, None] * mixed.shape[1] + channels, mixed * factor[:, None], live[:, None])
    tl.store(lses + rows, lse, live)


@triton.jit(do_not_specialize=["lengths", "width", "wanted", "splits"])
def merge(
    partial, lses, lengths, width, wanted, splits, gates, gate_stride, output, v_scale, HEADS: tl.constexpr,
    DIM: tl.constexpr, LOCAL: tl.constexpr, KEYS: tl.constexpr, AT_ONCE: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Without `lengths`, every split has been written."""
    token, head, used = tl.program_id(0), tl.program_id(1), splits
    if lengths is not None:
        length = tl.load(lengths + token // width)
        begin, size = _cut(length, width, wanted, splits, LOCAL, KEYS)
        used = tl.cdiv(length - begin, size)
    pdl_wait(PDL)
    merged, _ = merge_splits(
        partial, lses, (token * HEADS + head).to(tl.int64) * splits, 1, used, DIM, AT_ONCE
    )
    one = tl.arange(0, 1)
    store_heads(
        merged * v_scale, gates, gate_stride, output, token + one, head + one, one == 0, HEADS, GROUP,
        POWER_OF_TWO,
    )  # fmt: skip
