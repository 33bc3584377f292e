"""Finds a layer's experts, in each of the ways in which they get saved."""

from dataclasses import dataclass

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.formats import BYTES, PARTS, Module
from moeserve.errors import StartupError

PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


@dataclass(frozen=True)
class Projection:
    """The gate, up or down projection of every expert."""

    modules: list[Module]
    shape: tuple[int, int]  # of one module
    first_row: int = 0  # where this projection starts, in a module that holds gate and up together


def find_experts(catalog: Catalog, name: str, count: int, shape: tuple[int, int]) -> list[Projection]:
    """Gate, up and down. `shape` is one gate's."""
    width, channels = shape
    parent = name.rpartition(".")[0]
    for names in (
        (f"{name}.gate_up_proj", f"{name}.down_proj"),
        (f"{parent}.input_linear", f"{parent}.output_linear"),
    ):
        gate_up, down = (_stacked_module(catalog, one) for one in names)
        if gate_up.parts:
            # One of the two may be square, but never both.
            transposed = not (_lies_as(gate_up, 2 * width, channels) and _lies_as(down, channels, width))
            gates_and_ups = _unstack(gate_up, count, transposed)
            return [
                Projection(gates_and_ups, (2 * width, channels)),
                Projection(gates_and_ups, (2 * width, channels), first_row=width),
                Projection(_unstack(down, count, transposed), (channels, width)),
            ]
    present = (names for names in PROJECTION_NAMES if catalog.module(f"{name}.0.{names[0]}").parts)
    return [
        Projection([catalog.module(f"{name}.{expert}.{projection}") for expert in range(count)], module_shape)
        for projection, module_shape in zip(
            next(present, PROJECTION_NAMES[0]), (shape, shape, (channels, width)), strict=True
        )
    ]


def _stacked_module(catalog: Catalog, name: str) -> Module:
    """A stack may be a bare parameter, whose scales are then named with an underscore."""
    spellings = {part: f"{name}_{part}" for part in PARTS} | {"weight": name}
    parts = {part: catalog.tensors[full] for part, full in spellings.items() if full in catalog.tensors}
    return Module(name, parts | catalog.module(name).parts)


def _lies_as(stack: Module, outputs: int, inputs: int) -> bool:
    return stack.values.shape[1:] == (outputs, inputs // 2 if stack.values.dtype in BYTES else inputs)


def _unstack(stack: Module, count: int, transposed: bool) -> list[Module]:
    for stored in stack.parts.values():
        if stored.numel != 1 and stored.shape[0] != count:
            raise StartupError(f"{stored} should hold {count} experts according to the config.")
    return [
        Module(
            stack.name,
            {
                part: stored.expert(expert, transposed) if stored.shape[:1] == (count,) else stored
                for part, stored in stack.parts.items()
            },
        )
        for expert in range(count)
    ]
