"""What a layer is built from: its place in the checkpoint, the kernels on offer, and the rank's share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from moeserve.checkpoint.source import ALL, WeightSource
from moeserve.layers.caches import Pool
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import Weight

T = TypeVar("T")


class OnDemand(Sequence[T]):
    """Layers that are built when asked for and not kept, for a model too large to hold. Ask in order."""

    def __init__(self, make: Callable[[int], T], count: int) -> None:
        self._make, self._indices = make, range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._make(self._indices[index])


@dataclass(frozen=True)
class Builder:
    source: WeightSource
    selector: Selector
    meshes: Meshes
    page_size: int
    max_positions: int  # the longest sequence, with room for drafts past its end
    fp8_cache: bool = False
    max_drafts: int = 0
    pools: list[Pool] = field(default_factory=list)
    path: str = ""
    layers_on_demand: bool = False

    @property
    def target(self) -> Target:
        return self.selector.target

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, path=self.name(name))

    def name(self, child: str | int) -> str:
        return f"{self.path}.{child}" if self.path else str(child)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32, rows: slice = ALL) -> Tensor:
        return self.source.tensor(self.name(name), shape, dtype, rows)

    def weight(self, name: str, outputs: int, inputs: int, rows: slice = ALL, columns: slice = ALL) -> Weight:
        return self.source.linear(self.name(name), (outputs, inputs), rows, columns)

    def kernel(self, operation: Operation[Spec, K], spec: Spec) -> K:
        return self.selector.build(operation, spec)

    def layers(self, make: Callable[[int], T], count: int) -> Sequence[T]:
        return OnDemand(make, count) if self.layers_on_demand else [make(index) for index in range(count)]

    def declare(self, pool: Pool) -> str:
        """Ask the engine for a cache. It arrives in `Batch.caches` under the name returned."""
        self.pools.append(pool)
        return pool.name
