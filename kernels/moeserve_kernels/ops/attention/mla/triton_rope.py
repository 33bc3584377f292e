# mypy: allow-untyped-defs
"""RoPE on a tile of rows."""

import triton
import triton.language as tl


@triton.jit
def rotate(
    x, table, positions, INTERLEAVED: tl.constexpr, DIMS: tl.constexpr, FIRST: tl.constexpr = 0, sign=1.0
):
    """Turn DIMS channels of float32 [rows, channels], from FIRST on. Rows may share one position."""
    PAIRS: tl.constexpr = DIMS // 2
    angles = table + positions[:, None].to(tl.int64) * DIMS
    if INTERLEAVED:
        pair = tl.arange(0, x.shape[1] // 2)[None, :] - FIRST // 2
        turns = (pair >= 0) & (pair < PAIRS)
        cos, sin = tl.load(angles + pair, turns, 1.0), tl.load(angles + PAIRS + pair, turns, 0.0) * sign
        a, b = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        turned = tl.join(a * cos - b * sin, b * cos + a * sin).reshape(x.shape)
    else:
        column = tl.arange(0, x.shape[1])[None, :] - FIRST
        turns, leads = (column >= 0) & (column < DIMS), column < PAIRS
        pair = tl.where(leads, column, column - PAIRS)
        cos, sin = tl.load(angles + pair, turns, 1.0), tl.load(angles + PAIRS + pair, turns, 0.0) * sign
        partner = FIRST + tl.where(turns, tl.where(leads, column + PAIRS, pair), column)
        turned = x * cos + tl.gather(x, tl.broadcast_to(partner, x.shape), 1) * tl.where(leads, -sin, sin)
    return turned
