"""Builds a rank's share of a model on the meta device, by the code that would load it, and weighs it."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from moeserve.checkpoint.source import ALL, WeightSource
from moeserve.loader.model_loader import LoadedModel, ModelLoader
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable


@dataclass
class Tally:
    """A weight source that notes what it passes on, by name, since a tensor may be read in parts."""

    source: WeightSource
    parameters: dict[str, int] = field(default_factory=dict)
    expert_parameters: dict[str, int] = field(default_factory=dict)
    formats: dict[str, str] = field(default_factory=dict)
    tables: list[HostTable] = field(default_factory=list)
    tokenizer_file: Path | None = None  # its contents take no memory to speak of, so a preview does without

    def has(self, name: str) -> bool:
        return self.source.has(name)

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype, rows: slice = ALL) -> Tensor:
        self.parameters[name] = prod(shape)
        return self.source.tensor(name, shape, dtype, rows)

    def linear(self, name: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL) -> Weight:
        weight = self.source.linear(name, shape, rows, columns)
        self.parameters[name], self.formats[name] = prod(shape), _format(weight)
        return weight

    def experts(
        self, name: str, count: int, shape: tuple[int, int], experts: Sequence[int], rows: slice = ALL
    ) -> tuple[Weight, Weight, Weight]:
        weights = self.source.experts(name, count, shape, experts, rows)
        self.parameters[name] = self.expert_parameters[name] = 3 * count * prod(shape)
        self.formats[name] = " and ".join(dict.fromkeys(map(_format, weights)))
        return weights

    def host_table(self, name: str, shape: tuple[int, int]) -> HostTable:
        self.tables.append(self.source.host_table(name, shape))
        return self.tables[-1]

    def kv_scales(self, attention: str) -> tuple[float, float]:
        return self.source.kv_scales(attention)

    def skip(self, pattern: str) -> None:
        self.source.skip(pattern)


def _format(weight: Weight) -> str:
    return weight.format.replace(f" 1x{weight.shape[-1]}", " by row")


@dataclass(frozen=True)
class Preview:
    loaded: LoadedModel
    selector: Selector
    tally: Tally

    @property
    def weight_bytes(self) -> int:
        return held_bytes(self.loaded, "meta") - self.host_bytes

    @property
    def host_bytes(self) -> int:
        return held_bytes(self.tally.tables, "meta")


def preview(loader: ModelLoader, selector: Selector, meshes: Meshes) -> Preview:
    with loader.weights(selector.target) as source:
        tally = Tally(source)
        return Preview(loader.build(tally, selector, meshes), selector, tally)


def held_bytes(root: object, device_type: str) -> int:
    """The memory of every tensor that `root` keeps alive on such a device. Views count once."""
    storages = {tensor.untyped_storage() for tensor in _tensors(root) if tensor.device.type == device_type}
    return sum(storage.nbytes() for storage in storages)


def _tensors(root: object) -> Iterator[Tensor]:
    seen, pending = set(), [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            yield item
        else:  # a function's globals are not the model's
            pending += (item.__closure__ or ()) if isinstance(item, FunctionType) else gc.get_referents(item)
