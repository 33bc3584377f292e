"""Chooses a kernel for each layer, and proves it on that layer's own weights before it may serve."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from moeserve_kernels.core.operation import (
    GraphLimit,
    K,
    Kernel,
    Operation,
    Spec,
    relative_error,
    worst_row_error,
)
from moeserve_kernels.core.target import Target
from moeserve_kernels.runtime.triton_launch import compile_ahead

# A kernel matches if its error against float32 is at most this many times the reference's own.
ERROR_RATIO = 1.5
# The worst row is the worst of many draws, so it varies more. A lost row is still far beyond this.
ROW_ERROR_RATIO = 3
# Where the reference is exact, the order of float32 sums is all that may differ.
ROUNDING_ERROR = 1e-4


class NoKernelError(Exception):
    """Nothing that was allowed can run an operation."""


@dataclass
class KernelChoice:
    operation: str
    shape: str
    kernel: type[Kernel[Any]]
    declined: dict[str, str]  # better kernels that do not fit here, with their reasons
    failed: dict[str, str]  # better kernels that failed the self-check
    layers: int = 0
    graph_limit: GraphLimit | None = None


def allowed_error(reference_error: float) -> float:
    return max(ERROR_RATIO * reference_error, ROUNDING_ERROR)


def excess_error(
    ours: Tensor,
    reference: Tensor,
    truth: Tensor,
    measure: Callable[[Tensor, Tensor], float] = relative_error,
) -> str | None:
    """How `ours` strays further from float32's `truth` than the reference does, over all rows or in one."""
    bounds = [("error", measure(ours, truth), allowed_error(measure(reference, truth)))]
    if measure is relative_error:
        allowed = ROW_ERROR_RATIO * max(worst_row_error(reference, truth), ROUNDING_ERROR)
        bounds.append(("a row's error", worst_row_error(ours, truth), allowed))
    for name, error, allowed in bounds:
        if not error <= allowed:  # written so that NaN fails
            return f"{name} {error:.3g} where {allowed:.3g} is allowed, on a result of {tuple(truth.shape)}"
    return None


def mismatch(operation: Operation[Spec, K], kernel: K, spec: Spec) -> str | None:
    """Run `kernel` against the reference, and say how it fails if it does."""
    target = kernel.target
    if target.device.type == "cuda":
        compile_ahead(lambda: operation.probe(kernel, spec))
    actual = operation.probe(kernel, spec)
    exact = operation.probe(operation.reference(spec, target.exact()), spec)
    rounded: list[Tensor] = exact
    if target != target.exact():
        rounded = operation.probe(operation.reference(spec, target), spec)
    for ours, reference, truth in zip(actual, rounded, exact, strict=True):
        if reason := excess_error(ours, reference, truth, operation.error):
            return reason
    return None


@dataclass
class Selector:
    target: Target
    forced: Mapping[str, str] = field(default_factory=dict)  # an operation's name to a kernel's
    choices: dict[tuple[str, str], KernelChoice] = field(default_factory=dict)

    @property
    def capturable(self) -> bool:
        return all(choice.kernel.capturable for choice in self.choices.values())

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        key = operation.name, operation.describe(spec)
        if key not in self.choices:
            self.choices[key] = self._choose(operation, spec)
        choice = self.choices[key]
        kernel = choice.kernel(spec, self.target)
        choice.layers += 1
        choice.graph_limit = kernel.graph_limit
        return kernel  # type: ignore[return-value]

    def _choose(self, operation: Operation[Spec, K], spec: Spec) -> KernelChoice:
        shape = operation.describe(spec)
        declined: dict[str, str] = {}
        failed: dict[str, str] = {}
        for kernel in self._allowed(operation):
            if reason := kernel.refusal(spec, self.target):
                declined[kernel.name] = reason
            elif reason := self._failure(operation, kernel, spec):
                failed[kernel.name] = reason
            else:
                return KernelChoice(operation.name, shape, kernel, declined, failed)
        reasons = "; ".join(f"{name}: {reason}" for name, reason in (declined | failed).items())
        raise NoKernelError(f"No kernel can run {operation.name} ({shape}). {reasons}.")

    def _allowed(self, operation: Operation[Spec, K]) -> list[type[K]]:
        kernels = [*operation.kernels, operation.reference]
        wanted = self.forced.get(operation.name, "auto")
        if allowed := [kernel for kernel in kernels if wanted in ("auto", kernel.name)]:
            return allowed
        names = ", ".join(kernel.name for kernel in kernels)
        raise NoKernelError(f"There is no {operation.name} kernel named {wanted!r}: choose from {names}.")

    def _failure(self, operation: Operation[Spec, K], kernel: type[K], spec: Spec) -> str | None:
        if kernel is operation.reference or self.target.device.type == "meta":
            return None
        try:
            return mismatch(operation, kernel(spec, self.target), spec)
        except Exception as error:  # whatever stops a compile or a launch, the next kernel gets its turn
            last_line = str(error).strip().rpartition("\n")[2]
            return f"{type(error).__name__}: {last_line}"
