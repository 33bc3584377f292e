# mypy: allow-untyped-defs
"""Causal prefill attention in Triton, after FlashAttention-2, for heads of 16 to 256 channels.

A program's rows are consecutive tokens times one key head's query heads. The tensor cores bound it.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.common.triton_softmax import finish_softmax
from moeserve_kernels.ops.attention.gqa.triton_tiles import (
    attend_range,
    first_visible,
    start_rows,
    store_heads,
)
from moeserve_kernels.runtime.triton_common import pdl_wait


@triton.jit
def _find_sequence(starts, sequences, block, SHARING: tl.constexpr, ROWS: tl.constexpr):
    """Sequence s owns the blocks from (its first row // ROWS + s) on, leaving room for its partial one."""
    origin = tl.load(starts)
    count = 0
    for first in range(0, sequences, 128):
        indices = first + tl.arange(0, 128)
        begun = (tl.load(starts + indices, indices < sequences) - origin) * SHARING // ROWS + indices <= block
        count += tl.sum((begun & (indices < sequences)).to(tl.int32))
    sequence = count - 1
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    return sequence, start, end - start, block - (start - origin) * SHARING // ROWS - sequence


@triton.jit(
    do_not_specialize=["page_table", "table_stride", "slots", "lengths", "starts", "sequences", "width"]
)
def prefill(
    queries, cache, page_table, table_stride, slots, lengths, starts, sequences, width, gates, gate_stride,
    output, scale, v_scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, LOCAL: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Without `starts`, each sequence has `width` queries. Key tiles start at fixed positions either way."""
    pdl_wait(PDL)
    SHARING: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # the longest go first
    if starts is None:
        blocks = tl.cdiv(width * SHARING, ROWS)
        sequence, start, count, block = block // blocks, block // blocks * width, width, block % blocks
    else:
        sequence, start, count, block = _find_sequence(starts, sequences, block, SHARING, ROWS)
    if block * ROWS >= count * SHARING:
        return
    length = tl.load(lengths + sequence)
    pages = page_table + tl.load(slots + sequence).to(tl.int64) * table_stride

    rows = block * ROWS + tl.arange(0, ROWS)
    live = rows < count * SHARING
    tokens, heads = start + rows // SHARING, kv_head * SHARING + rows % SHARING
    positions = length - count + rows // SHARING
    offsets = (tokens.to(tl.int64) * HEADS + heads)[:, None] * DIM + tl.arange(0, DIM)[None, :]
    q = tl.load(queries + offsets, live[:, None], 0.0)

    lowest = tl.maximum(length - count + block * ROWS // SHARING, 0)
    end = tl.minimum(length - count + (block * ROWS + ROWS - 1) // SHARING + 1, length)
    head_cache = cache + kv_head * PAGE * DIM
    state = start_rows(ROWS, DIM)
    if LOCAL:
        begin = first_visible(lowest, LOCAL) // KEYS * KEYS
    else:
        begin = lowest // KEYS * KEYS
        state = attend_range(
            state, q, positions, head_cache, pages, 0, begin, scale, KV_HEADS, PAGE, 0, KEYS, False
        )
    mixed, peak, total = attend_range(
        state, q, positions, head_cache, pages, begin, end, scale, KV_HEADS, PAGE, LOCAL, KEYS, True
    )
    factor, _ = finish_softmax(peak, total)
    result = mixed * (v_scale * factor)[:, None]
    store_heads(result, gates, gate_stride, output, tokens, heads, live, HEADS, GROUP, POWER_OF_TWO)
