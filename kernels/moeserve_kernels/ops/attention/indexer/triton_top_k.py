# mypy: allow-untyped-defs
"""A device function that picks a row's best scores, exactly and in the order of their columns.

A rank is an integer that orders as float32 values do. The search fixes a threshold's rank two bits at a time.
"""

import triton
import triton.language as tl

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
def pick_best(scores, count, output, WANTED: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr):
    """Write the columns of the best WANTED of `count` scores, then -1s. The earlier of equals wins.

    There are under 2^21 scores and none is NaN, but NaN must follow them up to a multiple of PADDING.
    With POOL, a column's score is the highest of that many, and the last column always wins.
    """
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
    kept = tl.minimum(count, WANTED)
    for base in range(kept, WANTED, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        tl.store(output + columns, -1, columns < WANTED)
    return kept
