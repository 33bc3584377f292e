"""A shared expert's gate in plain torch."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target


@dataclass(frozen=True)
class SharedGateSpec:
    weight: Tensor  # [hidden_size] float32


class SharedGate(Kernel[SharedGateSpec]):
    capturable = True

    def __init__(self, spec: SharedGateSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.weight = spec.weight

    def __call__(self, output: Tensor, x: Tensor) -> Tensor:
        """The expert's `output` times sigmoid(x . weight). Both are [tokens, hidden_size]."""
        return (output * (x.float() * self.weight).sum(dim=1, keepdim=True).sigmoid()).to(output.dtype)
