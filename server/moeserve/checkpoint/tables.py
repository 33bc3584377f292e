"""Lookup tables too large for a GPU. They are mapped, never copied, so a node's ranks share one copy."""

import mmap
import warnings

import torch
from torch import Tensor

from moeserve.checkpoint.finite import require_finite
from moeserve.checkpoint.formats import BYTES, FLOATS, SCALES, VALUES, Module, alike, expect_shape
from moeserve.checkpoint.headers import Stored
from moeserve.checkpoint.quantization import DENSE, Scheme
from moeserve.checkpoint.quantizing import FP4_GROUPS
from moeserve.errors import StartupError
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

GROUP = 32  # channels that share an E8M0 scale
RANDOM_BYTES = 256 << 20  # the rest of a dummy table is zeros, which take no memory
MAP_NORESERVE = 0x4000


def mapped_table(
    shards: list[Module], shape: tuple[int, int], scale: float | None, preview: bool
) -> HostTable:
    """Every shard but the last has as many rows as the first. `scale` is the table's own, if it has one."""
    (rows, channels), first, part = shape, shards[0].values, shards[0].find(SCALES)
    size = first.shape[0] if first.shape and len(shards) > 1 else rows
    if not (len(shards) - 1) * size < rows <= len(shards) * size:
        raise StartupError(f"{first} and {len(shards) - 1} more shards cannot hold a table of {rows} rows.")
    values, is_fp4 = alike(shards, VALUES, shapes=False), first.dtype in BYTES
    scales = alike(shards, SCALES, shapes=False) if part and first.dtype not in FLOATS else []
    exponents = bool(scales) and scales[0].dtype in BYTES
    is_nvfp4 = is_fp4 and bool(scales) and scales[0].dtype == FP8 and scale is not None
    is_fp8 = first.dtype == FP8 and (exponents or (not scales and scale is not None))
    if not (first.dtype in (torch.bfloat16, torch.float32) or is_fp8 or is_nvfp4 or (is_fp4 and exponents)):
        raise StartupError(
            f"{first} should be BF16, E4M3 or FP4 with E8M0 scales in {shards[0].name}.scale, "
            "E4M3 with one weight_scale, or NVFP4 with a weight_scale_2."
        )
    widths = channels // 2 if is_fp4 else channels, channels // (GROUP if exponents else FP4_GROUPS["nvfp4"])
    for tensors, width in zip((values, scales), widths, strict=True):
        for number, stored in enumerate(tensors):
            expect_shape(stored, (min(size, rows - number * size), width))
    mapped = [_map(stored, preview) for stored in values]
    grids = [_map(stored, preview, exponents) for stored in scales]
    return HostTable(mapped[0], grids[0] if grids else None, scale or 1.0, (*mapped[1:],), (*grids[1:],))


def random_table(
    shape: tuple[int, int], scheme: Scheme, generator: torch.Generator, preview: bool
) -> HostTable:
    """BF16 in an unquantised model, or else FP4 or FP8, by group if its scales are that fine."""
    (rows, channels), is_fp4 = shape, scheme.kind in FP4_GROUPS
    dtype = torch.bfloat16 if scheme == DENSE else torch.uint8 if is_fp4 else FP8
    values = _zeros((rows, channels // 2 if is_fp4 else channels * dtype.itemsize), preview)
    scales = _zeros((rows, max(channels // FP4_GROUPS.get(scheme.kind, GROUP), 1)), preview)
    if not preview:
        filled = RANDOM_BYTES // values.shape[1]
        # Any sign and mantissa, and an exponent low enough that a value lies within 2. Scales lie around 1.
        values[:filled].random_(generator=generator).bitwise_and_(0xBB if is_fp4 else 0xBF)
        scales[:filled].random_(*((48, 64) if scheme.kind == "nvfp4" else (126, 129)), generator=generator)
    scales = scales.view(FP8) if scheme.kind == "nvfp4" else scales
    return HostTable(values.view(dtype), scales if is_fp4 or scheme.block == (GROUP, GROUP) else None)


def _map(stored: Stored, preview: bool, exponents: bool = False) -> Tensor:
    dtype = torch.uint8 if stored.dtype in BYTES else stored.dtype
    if preview:
        return torch.empty(stored.shape, dtype=dtype, device="meta")
    lead = stored.offset % mmap.ALLOCATIONGRANULARITY
    with stored.path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(), lead + stored.nbytes, access=mmap.ACCESS_READ, offset=stored.offset - lead
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        data = torch.frombuffer(mapping, dtype=dtype, count=stored.numel, offset=lead)
    require_finite(data, [stored], exponents)  # pinning would read every page anyway
    return data.view(stored.shape)


def _zeros(shape: tuple[int, int], preview: bool) -> Tensor:
    if preview:
        return torch.empty(shape, dtype=torch.uint8, device="meta")
    mapping = mmap.mmap(-1, shape[0] * shape[1], flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8).view(shape)
