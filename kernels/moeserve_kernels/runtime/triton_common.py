# mypy: allow-untyped-defs
"""Device functions that many Triton kernels share."""

import triton
import triton.language as tl

from moeserve_kernels.formats import activations

FP8_MAX = tl.constexpr(activations.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(activations.SMALLEST_PEAK)


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Wait for the previous kernel, then let the next one start and wait in its turn.

    In this order, code ahead of the call may read whatever was written two or more kernels ago, where a
    kernel that calls `pdl_trigger` does not count.
    Never call it in a pipelined loop: the compiler hoists loads above it.
    """
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_trigger(PDL: tl.constexpr):
    """Let the next kernel start even before the previous one ends, and fetch its weights meanwhile.

    Only for a brief kernel, since it then no longer counts towards the age of what may be read early.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Start bringing these lines into the L2 cache. It does not run in the interpreter."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def prefetch_rows(pointers, BYTES: tl.constexpr):
    """As `prefetch`, for whole rows. It needs Hopper or later."""
    sizes = tl.full(pointers.shape, BYTES, tl.int32)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;",
        "=r,l,r",
        [pointers, sizes],
        tl.int32,
        False,
        1,
    )


@triton.jit
def quantize_groups(x, POWER_OF_TWO: tl.constexpr):
    """FP8 values and a scale for each row of a float32 [groups, channels] tile."""
    scales = tl.maximum(tl.max(tl.abs(x), axis=1), SMALLEST_PEAK) * (1 / FP8_MAX)
    if POWER_OF_TWO:
        scales = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & ~0x7FFFFF).to(tl.float32, bitcast=True)
    return (x * tl.div_rn(tl.full(scales.shape, 1.0, tl.float32), scales)[:, None]).to(tl.float8e4nv), scales


@triton.jit
def store_quantized(
    x, values, scales, rows, live, first_column, CHANNELS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Quantise a float32 tile of whole groups into the `live` ones of `rows` of an `Fp8Activations`.

    `first_column` is a scalar, or one for each row as a column vector.
    """
    HEIGHT: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    GROUPS: tl.constexpr = (CHANNELS + GROUP - 1) // GROUP
    quantized, scale = quantize_groups(x.reshape(HEIGHT * WIDTH // GROUP, GROUP), POWER_OF_TWO)
    rows, live = rows.to(tl.int64)[:, None], live[:, None]
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    tl.store(
        values + rows * CHANNELS + columns, quantized.reshape(HEIGHT, WIDTH), live & (columns < CHANNELS)
    )
    groups = first_column // GROUP + tl.arange(0, WIDTH // GROUP)[None, :]
    tl.store(scales + rows * GROUPS + groups, scale.reshape(HEIGHT, WIDTH // GROUP), live & (groups < GROUPS))


@triton.jit
def store_rows(
    x, output, rows, live, first_column, CHANNELS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """Write a float32 tile to an `ActivationBuffer`'s tensors. The FP8 copy is made from the rounded rows."""
    rounded = x.to(tl.bfloat16)
    if len(output) != 2:
        columns = first_column + tl.arange(0, x.shape[1])[None, :]
        inside = live[:, None] & (columns < CHANNELS)
        tl.store(output[0] + rows.to(tl.int64)[:, None] * CHANNELS + columns, rounded, inside)
    if len(output) != 1:
        values, scales = output[len(output) - 2], output[len(output) - 1]
        widened = rounded.to(tl.float32)
        store_quantized(widened, values, scales, rows, live, first_column, CHANNELS, GROUP, POWER_OF_TWO)
