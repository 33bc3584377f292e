# mypy: allow-untyped-defs
"""Block-sparse attention for decodes with drafts, whose tokens share each load of the blocks that they chose.

A program's rows are one key head's query heads for all of a sequence's tokens. It takes a split of the union
that block_unions.cu made, and masks by membership. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.block_sparse.triton_blocks import key_starts, store_result
from moeserve_kernels.ops.attention.gqa.triton_tiles import start_rows, take_tile
from moeserve_kernels.runtime.triton_common import pdl_wait


@triton.jit(do_not_specialize=["page_table", "table_stride", "slots", "lengths"])
def order_pages(page_table, table_stride, slots, lengths, order, PAGE: tl.constexpr, PDL: tl.constexpr):
    """Writes each page's index in its sequence's page table. Sequences that share a page agree."""
    pdl_wait(PDL)
    own = page_table + tl.load(slots + tl.program_id(0)).to(tl.int64) * table_stride
    count = tl.cdiv(tl.load(lengths + tl.program_id(0)), PAGE)
    for first in range(0, count, 512):
        indices = first + tl.arange(0, 512)
        tl.store(order + tl.load(own + indices, indices < count, 0), indices, indices < count)


@triton.jit(do_not_specialize=["capacity", "slots", "width"])
def attend_unions(
    queries, cache, lengths, blocks, members, capacity, slots, width, partial, lses, gates, gate_stride,
    output, scale, v_scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, MEMBERS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`lengths`, `blocks` and `members` are as `Unions` in prefill_items.cuh has them."""
    SHARING: tl.constexpr = HEADS // KV_HEADS
    HALF_PAGE: tl.constexpr = KV_HEADS * PAGE * DIM
    sequence, kv_head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    steps, heads = tl.arange(0, ROWS) // SHARING, kv_head * SHARING + tl.arange(0, ROWS) % SHARING
    tokens, live, channels = sequence * width + steps, steps < width, tl.arange(0, DIM)[None, :]
    # The append kernel comes between the unions' and this one, so they may be read early.
    length = tl.load(lengths + sequence)
    size = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * size, length)
    ends = tl.where(tl.load(slots + tokens, live, 0) != 0, length - (width - 1 - steps), 0)
    blocks, members = blocks + sequence * capacity, members + sequence * (capacity // 32) * MEMBERS + steps
    pdl_wait(PDL)

    q = tl.load(queries + (tokens * HEADS + heads)[:, None] * DIM + channels, live[:, None], 0.0)
    state = start_rows(ROWS, DIM)
    for first in range(split * size, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        listed, present = tl.load(blocks + keys // BLOCK, keys < end, 0), (keys < end)[:, None]
        tile = cache + key_starts(listed, keys, kv_head, KV_HEADS, DIM, PAGE, BLOCK)[:, None] + channels
        k, v = tl.load(tile, present, 0.0), tl.load(tile + HALF_PAGE, present, 0.0)
        chosen = tl.load(members + first // (32 * BLOCK) * MEMBERS, live, 0)
        seen = (chosen[:, None] >> (keys // BLOCK % 32)[None, :] & 1 != 0) & (keys[None, :] < ends[:, None])
        state = take_tile(state, tl.where(seen, tl.dot(q, k.to(q.dtype).T), -float("inf")), v, scale, q.dtype)
    store_result(
        state, partial, lses, gates, gate_stride, output, v_scale, tokens, heads, live, HEADS, GROUP,
        POWER_OF_TWO,
    )  # fmt: skip
