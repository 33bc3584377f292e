"""How a tuning table spells GEMMs and tiles. These spellings are stored on disk, so they never change.

Nothing here follows a name in the code or a description in the log, which leaves both free to change.
"""

from dataclasses import MISSING, field, fields
from typing import Any

from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight

TileFields = dict[str, int | bool]


def stored_as(name: str, default: Any = MISSING) -> Any:
    """Declares a field of a tile, with its name in tables. A field that is added later needs a default."""
    return field(default=default, metadata={"stored_as": name})


def fields_of(tile: Any) -> TileFields:
    return {part.metadata["stored_as"]: getattr(tile, part.name) for part in fields(tile)}


def names_tile(stored: TileFields, tile: Any) -> bool:
    """A field that the table lacks takes its default."""
    return {part.metadata["stored_as"]: part.default for part in fields(tile)} | stored == fields_of(tile)


def gemm_name(kernel: str, weight: Weight, gated: bool) -> str:
    match weight:
        case DenseWeight():
            format = str(weight.values.dtype).removeprefix("torch.")
        case Fp8Weight():
            format = f"fp8 {weight.block[0]}x{weight.block[1]}" + " ue8m0" * weight.power_of_two_inputs
        case Fp4Weight():
            format = ("mxfp4" if weight.group == 32 else "nvfp4") + " ue8m0" * weight.power_of_two_inputs
    return f"{kernel} {'x'.join(map(str, weight.shape))} {format}" + " gated" * gated


def table_key(gemm: str, rows_per_token: float) -> str:
    return f"{gemm}, {rows_per_token:g} rows a token"
