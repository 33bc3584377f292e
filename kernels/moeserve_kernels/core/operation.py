"""An operation is a specification, a torch reference, and faster kernels that must match it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from moeserve_kernels.core.buckets import BUCKETS
from moeserve_kernels.core.target import Target

Spec = TypeVar("Spec")

DISTINCT_ROWS = 8
# A row counts as at least this share of the usual size, since one that cancels out has no digits to compare.
SMALLEST_ROW = 0.1


@dataclass(frozen=True)
class GraphLimit:
    """A graph with more than `chunk_tokens` holds only steps whose chunks have short contexts."""

    chunk_tokens: int
    cached_tokens: int  # the most that those contexts may hold in all, beyond the graph's own tokens


class Kernel(Generic[Spec]):
    """One way to run an operation. An instance is built for one layer and owns that layer's weights."""

    name: ClassVar[str] = "reference"
    capturable: ClassVar[bool] = False  # it never reads the device on the host, so a graph can hold it
    graph_limit: GraphLimit | None = None
    largest_probe: ClassVar[int] = DISTINCT_ROWS  # more tokens than this bring no new variant of it

    def __init__(self, spec: Spec, target: Target) -> None:
        self.target = target

    @classmethod
    def refusal(cls, spec: Spec, target: Target) -> str | None:
        """Why this kernel cannot serve here, if it cannot."""
        return None


K = TypeVar("K", bound=Kernel[Any])


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-30))


def worst_row_error(actual: Tensor, expected: Tensor) -> float:
    """The greatest relative error of any one row, which a norm over all of them would hide."""
    if expected.dim() < 2 or not expected.numel():
        return relative_error(actual, expected)
    errors, norms = (x.flatten(1).norm(dim=1) for x in (actual.float() - expected, expected))
    floor = (SMALLEST_ROW * norms.square().mean().sqrt()).clamp(min=1e-30)
    return float((errors / norms.maximum(floor)).max())


@dataclass(frozen=True)
class Operation(Generic[Spec, K]):
    name: str
    kernels: Sequence[type[K]]  # best first
    reference: type[K]  # the oracle, and the last resort
    describe: Callable[[Spec], str]  # layers with equal descriptions share one choice and one check
    # Runs a kernel on seeded inputs that reach every variant it compiles, and returns float32 results.
    probe: Callable[[K, Spec], list[Tensor]]
    error: Callable[[Tensor, Tensor], float] = relative_error


def probe_rows(target: Target, *shape: int, seed: int = 0) -> Tensor:
    """Normal values that bfloat16 holds exactly, so that every target sees the same ones."""
    generator = torch.Generator(target.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=target.device).bfloat16().to(target.dtype)


def probe_buckets(kernel: Kernel[Any], run: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Probe an operation whose rows are independent. `run` takes indices into DISTINCT_ROWS fixed rows.

    Large batches repeat those rows and report each value's extremes, so the reference need not run them.
    """

    @cache
    def extremes(tokens: int) -> Tensor:
        rows = torch.arange(-tokens, 0, device=kernel.target.device) % DISTINCT_ROWS
        copies = run(rows).unflatten(0, (-1, min(tokens, DISTINCT_ROWS)))
        return torch.cat((copies.amin(dim=0), copies.amax(dim=0))).float()

    return [extremes(min(tokens, kernel.largest_probe)) for tokens in BUCKETS]
