"""Dense GEMMs in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8, FP8_MAX, Activations, Fp8Format, as_seen, in_format
from moeserve_kernels.formats.weights import E2M1_VALUES, DenseWeight, Fp4Weight, Fp8Weight, Weight
from moeserve_kernels.ops.residual.norm import PendingNorm


@dataclass(frozen=True)
class LinearSpec:
    weight: Weight
    float32_output: bool = False
    follows_norm: bool = False  # it may be given the add-and-norm before it, through `after_norm`


@dataclass(frozen=True)
class GroupedLinearSpec:
    """A block-diagonal projection: each group of input channels has its own run of the weight's rows."""

    weight: Weight  # [groups * outputs of a group, inputs of a group]
    groups: int
    output_format: Fp8Format | None = None  # what the next GEMM takes


@dataclass(frozen=True)
class MlpSpec:
    """down(silu(gate(x)) * up(x)). The weights are stacked where it describes experts."""

    gate: Weight
    up: Weight
    down: Weight
    limit: float | None = None  # caps the gate from above, and `up` on both sides


def input_format(weight: Weight, target: Target) -> Fp8Format | None:
    if isinstance(weight, DenseWeight) or not target.quantize_activations:
        return None
    if isinstance(weight, Fp8Weight):
        return weight.input_format
    # Only the Hopper kernels multiply MXFP4 on the FP8 tensor cores.
    w4a8 = weight.power_of_two_inputs and target.runs_hopper_kernels and weight.shape[-1] % 128 == 0
    return Fp8Format(128, power_of_two=True) if w4a8 else None


def grouped_input_format(weight: Weight, target: Target) -> Fp8Format | None:
    """Inputs stay unquantised where a scale would span two groups."""
    format = input_format(weight, target)
    return None if format and weight.shape[-1] % format.group else format


def fp4_input_scale(weight: Weight, target: Target) -> float | None:
    """The static scale of NVFP4 activations, where the checkpoint has one and the tensor cores can use it."""
    native = target.capability >= 100 and target.quantize_activations and not target.portable
    return weight.input_scale if native and isinstance(weight, Fp4Weight) and weight.group == 16 else None


def round_to_nvfp4(x: Tensor, input_scale: float) -> Tensor:
    """The float32 values of `x` once quantised in groups of 16. Ties go to the even code."""
    groups = x.float().unflatten(1, (-1, 16)) / input_scale
    scales = (groups.abs().amax(dim=2, keepdim=True) / 6).clamp(max=FP8_MAX).to(FP8).float()
    sizes = (groups / scales.clamp(min=1e-30)).abs().clamp(max=E2M1_VALUES[7])
    spacing = torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
    return ((sizes / spacing).round() * spacing * groups.sign() * scales * input_scale).flatten(1)


def matmul(rows: Activations, weight: Weight, target: Target) -> Tensor:
    """rows @ weight.T in float32, from the inputs that a kernel sees."""
    x = as_seen(in_format(rows, input_format(weight, target)))
    if input_scale := fp4_input_scale(weight, target):
        x = round_to_nvfp4(x, input_scale)
    return x @ weight.dequantize().T


def swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return silu(gate) * up


def mlp(rows: Activations, spec: MlpSpec, target: Target) -> Tensor:
    hidden = swiglu(matmul(rows, spec.gate, target), matmul(rows, spec.up, target), spec.limit)
    return matmul(hidden.to(target.dtype), spec.down, target)


class Linear(Kernel[LinearSpec]):
    fused_norm_tokens = 0  # up to this many, `after_norm` is one launch

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = input_format(spec.weight, target)
        self.output_dtype = torch.float32 if spec.float32_output else target.dtype

    def __call__(self, rows: Activations) -> Tensor:
        """Rows that are not yet in `input_format` are quantised first."""
        return matmul(rows, self.spec.weight, self.target).to(self.output_dtype)

    def after_norm(self, pending: PendingNorm) -> Tensor:
        return self(pending.run())


class GroupedLinear(Kernel[GroupedLinearSpec]):
    def __init__(self, spec: GroupedLinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = grouped_input_format(spec.weight, target)

    def __call__(self, rows: Activations) -> Activations:
        """From [tokens, groups * inputs] to [tokens, groups * outputs].

        The result is in `output_format` if the kernel can fuse that, and else plain.
        """
        groups = self.spec.groups
        x = as_seen(in_format(rows, self.input_format)).unflatten(1, (groups, -1))
        y = torch.einsum("tgk,gnk->tgn", x, self.spec.weight.dequantize().unflatten(0, (groups, -1)))
        return in_format(y.flatten(1).to(self.target.dtype), self.spec.output_format)


class Mlp(Kernel[MlpSpec]):
    def __init__(self, spec: MlpSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = input_format(spec.gate, target)

    def __call__(self, rows: Activations) -> Tensor:
        return mlp(rows, self.spec, self.target).to(self.target.dtype)
