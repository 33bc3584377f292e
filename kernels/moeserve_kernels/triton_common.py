# mypy: allow-untyped-defs
"""Device functions that many Triton kernels share."""

import triton
import triton.language as tl

from moeserve_kernels import rows

FP8_MAX = tl.constexpr(rows.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(rows.SMALLEST_PEAK)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Wait for the previous kernel, then let the next one start and wait in its turn.

    In this order, code ahead of the call may read whatever was written two or more kernels ago.
    Never call it in a pipelined loop: the compiler hoists loads above it.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def quantize_groups(x, POWER_OF_TWO: tl.constexpr):
    """FP8 values and a scale for each row of a float32 [groups, channels] tile."""
    scales = tl.maximum(tl.max(tl.abs(x), axis=1), SMALLEST_PEAK) * (1 / FP8_MAX)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & ~0x7FFFFF).to(tl.float32, bitcast=True)
    return (x * tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)[:, None]).to(tl.float8e4nv), scales
