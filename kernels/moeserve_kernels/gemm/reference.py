"""Dense products in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.operation import Kernel
from moeserve_kernels.rows import Fp8Format, Rows, as_seen, in_format
from moeserve_kernels.target import Target
from moeserve_kernels.weights import Fp8Weight, Weight


@dataclass(frozen=True)
class LinearSpec:
    weight: Weight
    float32_output: bool = False


@dataclass(frozen=True)
class MlpSpec:
    """down(silu(gate(x)) * up(x)). The weights are stacked where it describes experts."""

    gate: Weight
    up: Weight
    down: Weight
    limit: float | None = None  # caps the gate from above, and `up` on both sides


def input_format(weight: Weight, target: Target) -> Fp8Format | None:
    return weight.input_format if isinstance(weight, Fp8Weight) and target.quantize_activations else None


def product(rows: Rows, weight: Weight, target: Target) -> Tensor:
    """rows @ weight.T in float32, from the inputs that a kernel would see."""
    return as_seen(in_format(rows, input_format(weight, target))) @ weight.dequantize().T


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(gate) * up


def mlp(rows: Rows, spec: MlpSpec, target: Target) -> Tensor:
    hidden = swiglu(product(rows, spec.gate, target), product(rows, spec.up, target), spec.limit)
    return product(hidden.to(target.dtype), spec.down, target)


class Linear(Kernel[LinearSpec]):
    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = input_format(spec.weight, target)
        self.output_dtype = torch.float32 if spec.float32_output else target.dtype

    def __call__(self, rows: Rows) -> Tensor:
        """Rows that are not yet in `input_format` are quantised first."""
        return product(rows, self.spec.weight, self.target).to(self.output_dtype)


class Mlp(Kernel[MlpSpec]):
    def __init__(self, spec: MlpSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = input_format(spec.gate, target)

    def __call__(self, rows: Rows) -> Tensor:
        return mlp(rows, self.spec, self.target).to(self.target.dtype)
