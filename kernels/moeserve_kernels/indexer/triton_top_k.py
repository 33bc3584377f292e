# mypy: allow-untyped-defs
"""A device function that picks a row's best scores, exactly and in the order of their columns."""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _ranks(scores, columns, count, POOL: tl.constexpr):
    """Integers that order as the scores do. With POOL a column is the peak of a block; the last wins."""
    if POOL:
        members = columns[:, None] * POOL + tl.arange(0, POOL)[None, :]
        x = tl.max(tl.load(scores + members, columns[:, None] < count - 1, float("inf")), axis=1)
    else:
        x = tl.load(scores + columns, columns < count, 0.0)
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))  # the two zeros are equal
    return tl.where(columns < count, bits ^ (bits >> 31 & 0x7FFFFFFF), LOWEST)


@triton.jit
def _threshold(scores, count, wanted, POOL: tl.constexpr, BLOCK: tl.constexpr):
    """The lowest rank that is kept, found two bits at a time, and how many of that rank are."""
    floor, step = tl.cast(LOWEST, tl.int64), tl.cast(1 << 30, tl.int64)
    reaching, above = count, 0
    while (reaching > wanted) & (step > 0):
        first, second, third = (
            (floor + step).to(tl.int32),
            (floor + 2 * step).to(tl.int32),
            (floor + 3 * step).to(tl.int32),
        )
        low, middle, high = (
            tl.zeros((BLOCK,), tl.int32),
            tl.zeros((BLOCK,), tl.int32),
            tl.zeros((BLOCK,), tl.int32),
        )
        for base in range(0, count, BLOCK):
            ranks = _ranks(scores, base + tl.arange(0, BLOCK), count, POOL)
            low += ranks >= first
            middle += ranks >= second
            high += ranks >= third
        one, two, three = tl.sum(low), tl.sum(middle), tl.sum(high)
        digit = (one >= wanted).to(tl.int32) + (two >= wanted) + (three >= wanted)
        reaching = tl.where(digit == 0, reaching, tl.where(digit == 1, one, tl.where(digit == 2, two, three)))
        above = tl.where(digit == 0, one, tl.where(digit == 1, two, tl.where(digit == 2, three, above)))
        floor += digit * step
        step >>= 2
    return floor.to(tl.int32), tl.where(reaching > wanted, wanted - above, wanted)


@triton.jit
def pick_best(scores, count, output, WANTED: tl.constexpr, POOL: tl.constexpr, BLOCK: tl.constexpr):
    """Write the columns of the best WANTED of `count` scores, then -1s. The earlier of equals wins."""
    threshold, ties_wanted = _threshold(scores, count, WANTED, POOL, BLOCK)
    kept, ties = 0, 0
    for base in range(0, count, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        ranks = _ranks(scores, columns, count, POOL)
        tied = (ranks == threshold) & (columns < count)
        keep = (ranks > threshold) | (tied & (ties + tl.cumsum(tied.to(tl.int32)) <= ties_wanted))
        tl.store(output + kept + tl.cumsum(keep.to(tl.int32)) - 1, columns, keep)
        kept += tl.sum(keep.to(tl.int32))
        ties += tl.sum(tied.to(tl.int32))
    for base in range(kept, WANTED, BLOCK):
        columns = base + tl.arange(0, BLOCK)
        tl.store(output + columns, -1, columns < WANTED)
    return kept
