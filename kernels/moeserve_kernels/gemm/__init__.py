"""Dense products with BF16, FP8 or FP4 weights: one projection, or a whole gated MLP."""

from torch import Tensor

from moeserve_kernels.gemm.reference import Linear, LinearSpec, Mlp, MlpSpec
from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.weights import describe

__all__ = ["LINEAR", "MLP", "Linear", "LinearSpec", "Mlp", "MlpSpec"]


def _describe_linear(spec: LinearSpec) -> str:
    return describe(spec.weight) + " to float32" * spec.float32_output


def describe_mlp(spec: MlpSpec) -> str:
    formats = dict.fromkeys(
        weight.format for weight in (spec.up, spec.down) if weight.format != spec.gate.format
    )
    return " and ".join((describe(spec.gate), *formats)) + " clamped" * (spec.limit is not None)


def _probe_linear(linear: Linear, spec: LinearSpec) -> list[Tensor]:
    return [linear(probe_rows(linear.target, n, spec.weight.shape[1])).float() for n in (1, 19)]


def _probe_mlp(mlp: Mlp, spec: MlpSpec) -> list[Tensor]:
    return [mlp(probe_rows(mlp.target, n, spec.gate.shape[1])).float() for n in (1, 19)]


LINEAR = Operation("linear", (), Linear, _describe_linear, _probe_linear)
MLP = Operation("mlp", (), Mlp, describe_mlp, _probe_mlp)
