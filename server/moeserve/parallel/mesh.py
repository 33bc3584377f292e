"""The groups of ranks that share a layer's work."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    def share(self, total: int, unit: int = 1) -> slice:
        """This rank's part of `total` things, such as heads, that are each `unit` wide."""
        return slice(total * self.rank // self.size * unit, total * (self.rank + 1) // self.size * unit)

    def all_reduce(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Meshes:
    tensor: Group = Group()  # shards attention, dense MLPs and the output layer
    expert: Group = Group()  # shards the experts
