"""Dense GEMMs with BF16, FP8 or FP4 weights: one projection, a grouped one, or a whole gated MLP."""

from torch import Tensor

from moeserve_kernels.core.operation import DISTINCT_ROWS, Operation, probe_buckets, probe_rows
from moeserve_kernels.formats.activations import Activations, Fp8Activations, in_format
from moeserve_kernels.formats.weights import describe
from moeserve_kernels.ops.gemm.cpu import CpuGroupedLinear, CpuLinear, CpuMlp
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.ops.gemm.gemv_dense import MOST_NORMED_TOKENS
from moeserve_kernels.ops.gemm.hopper_bf16 import HopperBf16Linear, HopperBf16Mlp
from moeserve_kernels.ops.gemm.hopper_linear import HopperGroupedLinear, HopperLinear, HopperMlp
from moeserve_kernels.ops.gemm.reference import (
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
)
from moeserve_kernels.ops.gemm.triton_linear import (
    NativeFp4Linear,
    NativeFp4Mlp,
    TritonGroupedLinear,
    TritonLinear,
    TritonMlp,
)
from moeserve_kernels.ops.residual.norm.reference import probe_norm

__all__ = [
    "GROUPED_LINEAR",
    "LINEAR",
    "MLP",
    "GroupedLinear",
    "GroupedLinearSpec",
    "Linear",
    "LinearSpec",
    "Mlp",
    "MlpSpec",
]


def _describe_linear(spec: LinearSpec) -> str:
    return describe(spec.weight) + " to float32" * spec.float32_output + " after a norm" * spec.follows_norm


def _describe_grouped(spec: GroupedLinearSpec) -> str:
    output = f" to {spec.output_format}" if spec.output_format else ""
    return f"{describe(spec.weight)} in {spec.groups} groups{output}"


def describe_mlp(spec: MlpSpec) -> str:
    formats = dict.fromkeys(
        weight.format for weight in (spec.up, spec.down) if weight.format != spec.gate.format
    )
    return " and ".join((describe(spec.gate), *formats)) + " clamped" * (spec.limit is not None)


def _values(rows: Activations) -> Tensor:
    return rows.dequantize() if isinstance(rows, Fp8Activations) else rows


def _probe(kernel: Linear | GroupedLinear | Mlp, channels: int) -> list[Tensor]:
    """Rows may come plain, or already quantised by the kernel before."""
    x = probe_rows(kernel.target, DISTINCT_ROWS, channels)
    quantized = probe_buckets(kernel, lambda rows: _values(kernel(in_format(x[rows], kernel.input_format))))
    return quantized + probe_buckets(kernel, lambda rows: _values(kernel(x[rows])))


def _probe_linear(linear: Linear, spec: LinearSpec) -> list[Tensor]:
    channels = spec.weight.shape[1]
    results = _probe(linear, channels)
    for tokens in range(1, 1 + MOST_NORMED_TOKENS * spec.follows_norm):
        pending = probe_norm(linear.target, probe_rows(linear.target, tokens, channels))
        results += [linear.after_norm(pending).float(), pending.new_residual.float()]
    return results


LINEAR: Operation[LinearSpec, Linear] = Operation(
    "linear",
    (HopperBf16Linear, CublasLinear, HopperLinear, NativeFp4Linear, TritonLinear, CpuLinear),
    Linear,
    _describe_linear,
    _probe_linear,
)
GROUPED_LINEAR: Operation[GroupedLinearSpec, GroupedLinear] = Operation(
    "grouped-linear",
    (HopperGroupedLinear, TritonGroupedLinear, CpuGroupedLinear),
    GroupedLinear,
    _describe_grouped,
    lambda linear, spec: _probe(linear, spec.groups * spec.weight.shape[1]),
)
MLP: Operation[MlpSpec, Mlp] = Operation(
    "mlp",
    (HopperMlp, HopperBf16Mlp, NativeFp4Mlp, TritonMlp, CpuMlp),
    Mlp,
    describe_mlp,
    lambda mlp, spec: _probe(mlp, spec.gate.shape[1]),
)
