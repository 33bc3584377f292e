# mypy: allow-untyped-defs
"""Exact top-k for any card, one program for each row of scores. The result is in the order of the columns.

A rank is an integer that orders as float32 values do. Each pass over the row counts the scores that reach
three trial ranks, which fixes two more bits of the k-th. It is bound by those passes, up to 16 of them.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.attention.indexer.triton_scores import VARYING, candidate_rows, count_candidates
from moeserve_kernels.runtime.triton_common import pdl_wait

PADDING = tl.constexpr(16)
LOWEST_RANK = tl.constexpr(-(2**31))
MINUS_INFINITY_RANK = tl.constexpr(-0x7F800001)
COUNT_BITS = tl.constexpr(21)


@triton.jit
def _load(scores, columns, count, POOL: tl.constexpr):
    """NaN past the end, which fails every comparison."""
    if POOL:
        members = columns[:, None] * POOL + tl.arange(0, POOL)[None, :]
        x = tl.max(tl.load(scores + members, columns[:, None] < count - 1, float("inf")), axis=1)
        x = tl.where(columns < count, x, float("nan"))
    else:
        x = tl.load(scores + columns, columns < tl.cdiv(count, PADDING) * PADDING, float("nan"))
    return x


@triton.jit
def _value(rank):
    bits = tl.maximum(rank, MINUS_INFINITY_RANK).to(tl.int32)
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _count_reaching(scores, count, first, second, third, POOL: tl.constexpr, BLOCK: tl.constexpr):
    low = tl.zeros((BLOCK,), tl.int32)
    middle, high = low, low
    for base in range(0, count, BLOCK):
        x = _load(scores, base + tl.arange(0, BLOCK), count, POOL)
        low += x >= first
        middle += x >= second
        high += x >= third
    packed = tl.sum(
        ((high.to(tl.int64) << COUNT_BITS) + middle << COUNT_BITS) + low
    )  # one reduction, not three
    MASK: tl.constexpr = 2**COUNT_BITS - 1
    return (
        (packed & MASK).to(tl.int32),
        (packed >> COUNT_BITS & MASK).to(tl.int32),
        (packed >> 2 * COUNT_BITS).to(tl.int32),
    )


@triton.jit
def _threshold(scores, count, wanted, POOL: tl.constexpr, BLOCK: tl.constexpr):
    """Scores above it are kept, and this many of those that equal it."""
    floor, step = tl.cast(LOWEST_RANK, tl.int64), tl.cast(1 << 30, tl.int64)
    reaching, above = count, 0
    while (reaching > wanted) & (step > 0):
        one, two, three = _count_reaching(
            scores,
            count,
            _value(floor + step),
            _value(floor + 2 * step),
            _value(floor + 3 * step),
            POOL,
            BLOCK,
        )
        digit = (one >= wanted).to(tl.int32) + (two >= wanted) + (three >= wanted)
        reaching = tl.where(digit == 0, reaching, tl.where(digit == 1, one, tl.where(digit == 2, two, three)))
        above = tl.where(digit == 0, one, tl.where(digit == 1, two, tl.where(digit == 2, three, above)))
        floor += digit * step
        step >>= 2
    return _value(floor), tl.where(reaching > wanted, wanted - above, wanted)


@triton.jit
def _pick_best(scores, count, output, WANTED: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr):
    """Write the columns of the best WANTED of `count` scores, then -1s. The earlier of equals wins.

    There are under 2^21 scores and none is NaN, but NaN must follow them up to a multiple of PADDING.
    With POOL, a column's score is the highest of that many, and the last column always wins.
    """
    if count > WANTED:
        threshold, ties_wanted = _threshold(scores, count, WANTED, POOL, BLOCK)
        higher, ties = 0, 0
        for base in range(0, count, BLOCK):
            columns = base + tl.arange(0, BLOCK)
            x = _load(scores, columns, count, POOL)
            kinds = tl.where(x == threshold, 1 << 16, (x > threshold).to(tl.int32))  # so one scan counts both
            so_far = tl.cumsum(kinds)
            tie = ties + (so_far >> 16)
            keep = (x > threshold) | ((x == threshold) & (tie <= ties_wanted))
            tl.store(output + higher + (so_far & 0xFFFF) + tl.minimum(tie, ties_wanted) - 1, columns, keep)
            total = tl.sum(kinds)
            higher += total & 0xFFFF
            ties += total >> 16
    else:
        for base in range(0, WANTED, BLOCK):
            columns = base + tl.arange(0, BLOCK)
            tl.store(output + columns, tl.where(columns < count, columns, -1), columns < WANTED)


@triton.jit(do_not_specialize=VARYING)
def top_k(
    scores, width, first, page_table, table_stride, slots, positions, blocks, rows, counts, named,
    PAGE_ROWS: tl.constexpr, TOP_K: tl.constexpr, TOP_BLOCKS: tl.constexpr, STEP: tl.constexpr,
    RATIO: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = first + tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token)
    count = count_candidates(slot, tl.load(positions + token), RATIO, BLOCK, LISTED)
    own_scores, own_rows = scores + tl.program_id(0).to(tl.int64) * width, rows + token * TOP_K
    if named is not None:
        own_named = named + token * TOP_BLOCKS
        _pick_best(own_scores, tl.cdiv(count, BLOCK), own_named, TOP_BLOCKS, BLOCK, STEP // BLOCK)
    # The columns wait in the list itself, and are then replaced by their cache rows.
    _pick_best(own_scores, count, own_rows, TOP_K, 0, STEP)
    kept = tl.minimum(count, TOP_K)
    tl.store(counts + token, kept)
    own_pages = page_table + slot.to(tl.int64) * table_stride
    own_blocks = None if blocks is None else blocks + token * LISTED
    tl.debug_barrier()
    for base in range(0, kept, STEP):
        places = base + tl.arange(0, STEP)
        columns = tl.load(own_rows + places, places < kept, 0)
        found = candidate_rows(own_pages, own_blocks, columns, PAGE_ROWS, BLOCK)
        tl.store(own_rows + places, found.to(tl.int32), places < kept)
