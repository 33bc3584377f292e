"""Dense products with BF16, FP8 or FP4 weights: one projection, or a whole gated MLP."""

from torch import Tensor

from moeserve_kernels.core.operation import DISTINCT_ROWS, Operation, probe_buckets, probe_rows
from moeserve_kernels.formats.activations import in_format
from moeserve_kernels.formats.weights import describe
from moeserve_kernels.ops.gemm.cpu import CpuLinear, CpuMlp
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.ops.gemm.hopper_linear import HopperLinear, HopperMlp
from moeserve_kernels.ops.gemm.reference import Linear, LinearSpec, Mlp, MlpSpec
from moeserve_kernels.ops.gemm.triton_linear import NativeFp4Linear, NativeFp4Mlp, TritonLinear, TritonMlp

__all__ = ["LINEAR", "MLP", "Linear", "LinearSpec", "Mlp", "MlpSpec"]


def _describe_linear(spec: LinearSpec) -> str:
    return describe(spec.weight) + " to float32" * spec.float32_output


def describe_mlp(spec: MlpSpec) -> str:
    formats = dict.fromkeys(
        weight.format for weight in (spec.up, spec.down) if weight.format != spec.gate.format
    )
    return " and ".join((describe(spec.gate), *formats)) + " clamped" * (spec.limit is not None)


def _probe(kernel: Linear | Mlp, channels: int) -> list[Tensor]:
    """Rows may come plain, or already quantised by the kernel before."""
    x = probe_rows(kernel.target, DISTINCT_ROWS, channels)
    quantized = probe_buckets(kernel, lambda rows: kernel(in_format(x[rows], kernel.input_format)))
    return quantized + probe_buckets(kernel, lambda rows: kernel(x[rows]))


LINEAR: Operation[LinearSpec, Linear] = Operation(
    "linear",
    (CublasLinear, HopperLinear, NativeFp4Linear, TritonLinear, CpuLinear),
    Linear,
    _describe_linear,
    lambda linear, spec: _probe(linear, spec.weight.shape[1]),
)
MLP: Operation[MlpSpec, Mlp] = Operation(
    "mlp",
    (HopperMlp, NativeFp4Mlp, TritonMlp, CpuMlp),
    Mlp,
    describe_mlp,
    lambda mlp, spec: _probe(mlp, spec.gate.shape[1]),
)
