"""What the CPU's kernels share: weights laid out for the fastest GEMM that torch has here.

Decode is bound by the bytes it reads, so weights stay 16 bits wide wherever that loses nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import linear

from moeserve_kernels.core.operation import Kernel, Spec, relative_error
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight
from moeserve_kernels.runtime import onednn

# Multiplies float32 rows by a weight's transpose, and gives float32.
Matmul = Callable[[Tensor], Tensor]

# What rounding a weight to float16 may cost: as good as nothing, or a hundredth of FP8 inputs' own error.
LOSSLESS = 1e-5
LOST_IN_FP8 = 3e-4
SAMPLED_ROWS = 64


class CpuKernel(Kernel[Spec]):
    name = "cpu"

    @classmethod
    def refusal(cls, spec: Spec, target: Target) -> str | None:
        return None if target.device.type == "cpu" and not target.is_gpu else "runs on the CPU"


def multiplies_bfloat16() -> bool:
    """Whether this CPU has BF16 instructions. Without them, torch's BF16 GEMMs are many times slower."""
    return torch.cpu._is_avx512_bf16_supported() and onednn.takes_bfloat16()


def best_dtype() -> torch.dtype:
    """The activation type in which this CPU is fastest."""
    return torch.bfloat16 if multiplies_bfloat16() else torch.float32


def stays_bfloat16(weights: Sequence[Weight], target: Target) -> bool:
    """Whether these weights are multiplied as they are, by BF16 instructions."""
    types = {weight.values.dtype if isinstance(weight, DenseWeight) else None for weight in weights}
    return {target.dtype, *types} == {torch.bfloat16} and multiplies_bfloat16()


def widening_refusal(weights: Sequence[Weight], target: Target) -> str | None:
    fits = target.widen_weights or all(isinstance(weight, DenseWeight) for weight in weights)
    return None if fits else "the weights would not fit in memory once widened"


def prepare_matmul(parts: Sequence[Weight], target: Target, may_round: bool = False) -> Matmul:
    """One GEMM for weights whose outputs lie side by side. `may_round` allows BF16 results."""
    if may_round and stays_bfloat16(parts, target):
        packed = onednn.PackedWeight(
            torch.cat([part.values for part in parts if isinstance(part, DenseWeight)])
        )
        narrow = onednn.on_padded_rows(packed)
        return lambda x: narrow(x.bfloat16()).float()
    fp4 = [part for part in parts if isinstance(part, Fp4Weight)]
    if len(fp4) == len(parts):
        # Short of their last scale, FP4 weights are exact in float16.
        scales = torch.cat([part.row_scales for part in fp4])
        unscaled = _widened([replace(part, row_scales=torch.ones(part.shape[0])) for part in fp4], LOSSLESS)
        return lambda x: unscaled(x).mul_(scales)
    fp8_inputs = target.quantize_activations and all(isinstance(part, Fp8Weight) for part in parts)
    return _widened(parts, LOST_IN_FP8 if fp8_inputs else LOSSLESS)


def _widened(parts: Sequence[Weight], tolerance: float) -> Matmul:
    values = torch.cat(
        [part.values if isinstance(part, DenseWeight) else part.dequantize() for part in parts]
    )
    values = values.float()
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not _fits_float16(values, tolerance):
        return lambda x: linear(x, values)
    # FBGEMM reads float16 weights, and multiplies and sums in float32.
    packed = torch.ops.quantized.linear_prepack_fp16(values, None)
    # `op` skips a Python wrapper that costs as much as a small GEMM.
    multiply = torch.ops.quantized.linear_dynamic_fp16.op
    return lambda x: multiply(x, packed)


def _fits_float16(values: Tensor, tolerance: float) -> bool:
    """Any one value may overflow. Lost precision comes from the weight's format, so some rows show it."""
    sample = values[:: max(len(values) // SAMPLED_ROWS, 1)]
    in_range = torch.stack(values.aminmax()).half().isfinite().all()
    return bool(in_range) and relative_error(sample.half(), sample) <= tolerance
