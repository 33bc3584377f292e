"""What the launchers of gemv_ring.cuh and gemv_norm.cuh share.

Two CTAs of such a kernel on one SM take twice as long, and the hardware pairs them whenever they fit. So each
takes just over half of something: shared memory or registers. Its neighbours need the other half to start
early, and take their own half of the other resource.
"""

from collections.abc import Mapping

from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.hopper_bf16 import aligned
from moeserve_kernels.ops.residual.norm import PendingNorm
from moeserve_kernels.runtime.cuda.launch import SHARED_GRAIN, Argument, float_bits, shared_bytes_each


def over_half(target: Target) -> int:
    """Of an SM's shared memory."""
    return shared_bytes_each(target.shared_memory, 2) + SHARED_GRAIN


def under_half(target: Target) -> int:
    """It fits beside `over_half`, and beside what the driver keeps for a few small CTAs."""
    return shared_bytes_each(target.shared_memory, 2) - 4096


def splitting_warps(inputs: int, most: int) -> int:
    """The most warps that split the K blocks evenly."""
    return max(warps for warps in range(1, most + 1) if inputs // 128 % warps == 0)


def ring_bytes(gemm: Mapping[str, float], warps: int, depth: int) -> int:
    """Of a `WarpRing` for each warp. `gemm` has the constants of the weights' GEMM."""
    slot = 16 * 72 + 64 if gemm["FP4"] else 16 * 128 + (112 if gemm["ROW_SCALED"] else 4)
    return warps * -(-depth * (slot + 8) // 128) * 128


def staged_bytes(inputs: int, warps: int, tokens: int) -> int:
    """Of `StagedRows`, at most."""
    return tokens * (inputs // 128 * 260 + 4 * warps) + 32


def norm_arguments(x: Tensor | PendingNorm) -> tuple[Argument, ...]:
    """For NORM_PARAMETERS."""
    if isinstance(x, Tensor):
        return (rows := aligned(x)), rows.stride(0), None, None, None, 0, 0
    update, spec = aligned(x.update), x.norm.spec
    return (
        update,
        update.stride(0),
        x.residual,
        x.new_residual,
        spec.weight,
        float_bits(spec.eps),
        float_bits(x.scale),
    )
