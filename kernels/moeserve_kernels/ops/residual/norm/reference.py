"""RMSNorm in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel, probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format


@dataclass(frozen=True)
class NormSpec:
    weight: Tensor  # float32
    eps: float
    output_format: Fp8Format | None = None  # what the next GEMM takes


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight


class Norm(Kernel[NormSpec]):
    capturable = True

    def __init__(self, spec: NormSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None

    def __call__(self, x: Tensor) -> Activations:
        """Normalise [tokens, channels], which may be a slice of wider rows."""
        return in_format(rms_norm(x, self.spec.weight, self.spec.eps).to(x.dtype), self.output_format)

    def after_adding(self, update: Tensor, residual: Tensor, scale: float = 1.0) -> Activations:
        """Add `scale * update` to `residual` in place, and normalise the sum."""
        return self(residual.add_(update, alpha=scale))


@dataclass(frozen=True)
class PendingNorm:
    """An add-and-norm that is left to the kernel that reads its result. That kernel fills `new_residual`."""

    norm: Norm
    update: Tensor
    residual: Tensor
    new_residual: Tensor
    scale: float = 1.0

    def run(self) -> Activations:
        return self.norm.after_adding(self.update, self.new_residual.copy_(self.residual), self.scale)


def probe_norm(target: Target, x: Tensor) -> PendingNorm:
    """One whose update is `x`."""
    residual, gains = probe_rows(target, *x.shape, seed=1), probe_rows(target, x.shape[1], seed=2)
    norm = Norm(NormSpec(1 + gains.float() / 4, eps=0.125), target)
    return PendingNorm(norm, x, residual, torch.empty_like(residual), scale=0.5)
