# mypy: allow-untyped-defs
"""Rotary position embedding (RoPE) on a tile in registers: whole or partial, by halves or adjacent pairs."""

import triton
import triton.language as tl


@triton.jit
def rotate(
    x, table, positions, INTERLEAVED: tl.constexpr, DIMS: tl.constexpr, FIRST: tl.constexpr = 0, sign=1.0
):
    """Rotate DIMS channels of float32 [rows, channels], from FIRST on. A `sign` of -1 undoes a rotation.

    `positions` is [rows], or [1] if the rows share one. `table` is a `Rope`'s.
    """
    ROWS: tl.constexpr = x.shape[0]
    CHANNELS: tl.constexpr = x.shape[1]
    PAIRS: tl.constexpr = DIMS // 2
    angles = table + positions[:, None].to(tl.int64) * DIMS
    if INTERLEAVED:
        pair = tl.arange(0, CHANNELS // 2)[None, :] - FIRST // 2
        inside = (pair >= 0) & (pair < PAIRS)
        cos, sin = tl.load(angles + pair, inside, 1.0), tl.load(angles + PAIRS + pair, inside, 0.0) * sign
        a, b = x.reshape(ROWS, CHANNELS // 2, 2).split()
        rotated = tl.join(a * cos - b * sin, b * cos + a * sin).reshape(x.shape)
    else:
        channel = tl.arange(0, CHANNELS)[None, :]
        inside = (channel >= FIRST) & (channel < FIRST + DIMS)
        within = (channel + (DIMS - FIRST % DIMS) % DIMS) % DIMS
        pair, leads = within % PAIRS, within < PAIRS
        cos, sin = tl.load(angles + pair, inside, 1.0), tl.load(angles + PAIRS + pair, inside, 0.0) * sign
        if CHANNELS % DIMS == 0 and FIRST % DIMS == 0:
            # Swaps the halves exactly, with one shuffle a value: far fewer than a gather takes.
            bits = x.to(tl.int32, bitcast=True).reshape(ROWS, CHANNELS // DIMS, 2, PAIRS)
            swapped = tl.sum(bits, axis=2, keep_dims=True) - bits
            partner = swapped.reshape(x.shape).to(tl.float32, bitcast=True)
        else:
            source = tl.where(inside, tl.where(leads, channel + PAIRS, channel - PAIRS), channel)
            partner = tl.gather(x, tl.broadcast_to(source, x.shape), 1)
        rotated = x * cos + partner * tl.where(leads, -sin, sin)
    return rotated
