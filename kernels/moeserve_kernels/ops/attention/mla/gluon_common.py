# mypy: allow-untyped-defs
"""Layouts and barriers that the Gluon kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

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
