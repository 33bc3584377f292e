# mypy: allow-untyped-defs
"""Layouts, barriers and the FP8 cast that the Gluon kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from moeserve_kernels.runtime.triton_common import FP8_MAX, SMALLEST_PEAK

# Triton renamed these after 3.6.
sync_group = getattr(gl, "barrier", None) or gl.thread_barrier
copy_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))
# A warp group moves rows of bfloat16, 16 bytes to a thread.
COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
PUBLISHING_ARRIVALS = gl.constexpr(128 + 1)  # each thread's, and the group's


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(made.index(i), count=ARRIVALS)
    return made


@gluon.jit
def signal(barrier, wanted=True):
    """Arrive once, when the whole warp group has come this far."""
    sync_group()
    mbarrier.arrive(barrier, pred=wanted)


@gluon.jit
def publish(barrier):
    """As `signal`, for a group that wrote: each thread also arrives for itself, once its copies have landed.

    That lets the race checker follow plain stores too, which it cannot across another thread's arrival.
    """
    async_copy.mbarrier_arrive(barrier, increment_count=False)
    signal(barrier)


@gluon.jit
def quantize_rows(x, POWER_OF_TWO: gl.constexpr):
    """FP8 values and a scale for each row of a tile."""
    x = x.to(gl.float32)
    scales = gl.maximum(gl.max(gl.abs(x), axis=1), SMALLEST_PEAK) * (1 / FP8_MAX)
    if POWER_OF_TWO:
        bits = (scales.to(gl.int32, bitcast=True) + 0x7FFFFF) & ~0x7FFFFF
        scales, inverses = bits.to(gl.float32, bitcast=True), (0x7F000000 - bits).to(gl.float32, bitcast=True)
    else:
        inverses = gl.div_rn(gl.full_like(scales, 1.0), scales)
    return (x * inverses[:, None]).to(gl.float8e4nv), scales
