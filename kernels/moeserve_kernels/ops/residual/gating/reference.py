"""A sigmoid gate in plain torch."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format


@dataclass(frozen=True)
class GatingSpec:
    channels: int
    weight: Tensor | None = None  # [channels] float32: if given, a row has one gate, its product with this
    output_format: Fp8Format | None = None


class Gating(Kernel[GatingSpec]):
    capturable = True

    def __init__(self, spec: GatingSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None

    def __call__(self, x: Tensor, gates: Tensor) -> Activations:
        """x * sigmoid(gates). Both are [tokens, channels], and `gates` may be a slice of wider rows."""
        gates = gates.float()
        if self.spec.weight is not None:
            gates = (gates * self.spec.weight).sum(dim=1, keepdim=True)
        return in_format((x * gates.sigmoid()).to(x.dtype), self.output_format)
