"""Dense GEMMs on the CPU."""

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, as_seen, in_format
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm.reference import (
    GroupedLinear,
    GroupedLinearSpec,
    Linear,
    LinearSpec,
    Mlp,
    MlpSpec,
    input_format,
    swiglu,
)
from moeserve_kernels.runtime.cpu import CpuKernel, prepare_matmul, widening_refusal


class CpuLinear(CpuKernel[LinearSpec], Linear):
    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._matmul = prepare_matmul([spec.weight], target, may_round=not spec.float32_output)
        del self.spec  # or the weights would be held twice

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or widening_refusal([spec.weight], target)

    def __call__(self, rows: Activations) -> Tensor:
        return self._matmul(as_seen(in_format(rows, self.input_format))).to(self.output_dtype)


class CpuGroupedLinear(CpuKernel[GroupedLinearSpec], GroupedLinear):
    def __init__(self, spec: GroupedLinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        parts = spec.weight.dequantize().chunk(spec.groups)
        self._matmuls = [prepare_matmul([DenseWeight(part)], target) for part in parts]
        del self.spec

    @classmethod
    def refusal(cls, spec: GroupedLinearSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or widening_refusal([spec.weight], target)

    def __call__(self, rows: Activations) -> Tensor:
        parts = as_seen(in_format(rows, self.input_format)).chunk(len(self._matmuls), dim=1)
        results = [matmul(x) for matmul, x in zip(self._matmuls, parts, strict=True)]
        return torch.cat(results, dim=1).to(self.target.dtype)


class CpuMlp(CpuKernel[MlpSpec], Mlp):
    def __init__(self, spec: MlpSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._gate_up = prepare_matmul([spec.gate, spec.up], target)
        self._down = prepare_matmul([spec.down], target)
        self._limit, self._hidden_format = spec.limit, input_format(spec.down, target)
        del self.spec

    @classmethod
    def refusal(cls, spec: MlpSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or widening_refusal([spec.gate, spec.up, spec.down], target)

    def __call__(self, rows: Activations) -> Tensor:
        gate_up = self._gate_up(as_seen(in_format(rows, self.input_format)))
        return self._down(activate(gate_up, self._limit, self._hidden_format)).to(self.target.dtype)


def activate(gate_up: Tensor, limit: float | None, format: Fp8Format | None) -> Tensor:
    """SwiGLU of the two halves, as a GEMM that takes `format` sees it."""
    gate, up = gate_up.chunk(2, dim=1)
    return as_seen(in_format(swiglu(gate, up, limit), format))
