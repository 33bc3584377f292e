"""Operations that work out a step's metadata on the device."""

from torch import Tensor

from moeserve_kernels.core.operation import Kernel, Spec
from moeserve_kernels.core.target import Target


class Planner(Kernel[Spec]):
    """For `batch.plan`. Those with equal specs are equal, so their layers share one plan."""

    capturable = True

    def __init__(self, spec: Spec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.spec == self.spec

    def __hash__(self) -> int:
        return hash(self.spec)


def count_differences(actual: Tensor, expected: Tensor) -> float:
    """The error of integer results, which must be exact."""
    return float((actual != expected).sum())
