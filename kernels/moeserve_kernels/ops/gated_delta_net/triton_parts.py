# mypy: allow-untyped-defs
"""What comes before and after the delta rule itself, as device functions."""

import triton
import triton.language as tl

from moeserve_kernels.ops.gated_delta_net import reference
from moeserve_kernels.runtime.triton_common import store_rows

LENGTH_EPS = tl.constexpr(reference.LENGTH_EPS)


@triton.jit
def convolved(
    first_row, stride, ring, taps, steps, first_position, channels, live, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    """silu(convolution) at `steps` of a run, in the shape of `live`."""
    total = tl.zeros(live.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        source = steps - (TAPS - 1 - tap)
        x = tl.load(first_row + source.to(tl.int64) * stride + channels, live & (source >= 0), 0.0)
        x = x.to(tl.float32)
        if tap < TAPS - 1:
            position = first_position + source
            saved = ring + tl.maximum(position, 0) % RING * CHANNELS + channels
            x += tl.load(saved, live & (source < 0) & (position >= 0), 0.0)
        total = tl.fma(x, tl.load(taps + tap * CHANNELS + channels), total)
    return total * tl.sigmoid(total)


@triton.jit
def unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) + LENGTH_EPS)


@triton.jit
def decay_and_strength(ba, rates, biases, head, live, HEADS: tl.constexpr):
    """The decay's logarithm, and how much of the correction applies. Rows that are not `live` do nothing."""
    b = tl.load(ba + head, live, 0.0).to(tl.float32)
    a = tl.load(ba + HEADS + head, live, 0.0).to(tl.float32) + tl.load(biases + head)
    small = tl.exp(-tl.abs(a))
    # Slow heads live where 1 + small rounds away most of small.
    softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small * (1 - 0.5 * small), tl.log(1 + small))
    return tl.where(live, -tl.load(rates + head) * softplus, 0.0), tl.where(live, tl.sigmoid(b), 0.0)


@triton.jit
def output_gains(gates, stride, norm, rows, live, head, DIM: tl.constexpr, SILU: tl.constexpr):
    """The norm's weights times each row's gates, for one head."""
    columns = tl.arange(0, DIM)[None, :]
    z = tl.load(gates + rows.to(tl.int64)[:, None] * stride + head * DIM + columns, live[:, None], 0.0)
    z = z.to(tl.float32)
    return tl.load(norm + columns) * tl.sigmoid(z) * (z if SILU else 1.0)


@triton.jit
def store_normed(
    read, gains, eps, output, rows, live, head, HEADS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Scale, normalise and store what unit queries `read` [rows, channels] from one head."""
    DIM: tl.constexpr = read.shape[1]
    read *= DIM**-0.5
    normed = read * tl.rsqrt(tl.sum(read * read, axis=1, keep_dims=True) / DIM + eps)
    store_rows(normed * gains, output, rows, live, head * DIM, HEADS * DIM, GROUP, POWER_OF_TWO)
