"""Lookup tables too large for a GPU. They are mapped, never copied, so a node's ranks share one copy."""

import mmap
import warnings

import torch
from torch import Tensor

from moeserve.checkpoint.formats import BYTES, SCALES, Module, expect_shape
from moeserve.checkpoint.headers import Stored
from moeserve.checkpoint.quantization import DENSE, Scheme
from moeserve.errors import StartupError
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable

GROUP = 32  # channels that share a scale
RANDOM_BYTES = 256 << 20  # the rest of a dummy table is zeros, which take no memory
MAP_NORESERVE = 0x4000


def mapped_table(module: Module, shape: tuple[int, int], preview: bool) -> HostTable:
    values, part = module.values, module.find(SCALES)
    expect_shape(values, shape)
    if values.dtype in (torch.bfloat16, torch.float32):
        return HostTable(_map(values, preview))
    if values.dtype != FP8 or part is None or module.parts[part].dtype not in BYTES:
        raise StartupError(f"{values} should be BF16, or E4M3 with E8M0 scales in {module.name}.scale.")
    expect_shape(module.parts[part], (shape[0], shape[1] // GROUP))
    return HostTable(_map(values, preview), _map(module.parts[part], preview).view(torch.uint8))


def sharded_table(shards: list[Stored], shape: tuple[int, int], scale: float, preview: bool) -> HostTable:
    """Every shard but the last has as many rows as the first."""
    rows, channels = shape
    size = shards[0].shape[0] if shards[0].shape else 0
    if not (len(shards) - 1) * size < rows <= len(shards) * size:
        raise StartupError(
            f"{shards[0]} and {len(shards) - 1} more shards cannot hold a table of {rows} rows."
        )
    for number, shard in enumerate(shards):
        expect_shape(shard, (min(size, rows - number * size), channels))
        if shard.dtype != shards[0].dtype or shard.dtype not in (FP8, torch.bfloat16, torch.float32):
            raise StartupError(f"{shard} should be BF16 or E4M3, as all of its table's shards should.")
    first, *further = (_map(shard, preview) for shard in shards)
    return HostTable(first, scale=scale, further=tuple(further))


def random_table(
    shape: tuple[int, int], scheme: Scheme, generator: torch.Generator, preview: bool
) -> HostTable:
    """BF16 in an unquantised model. Otherwise FP8, with scales by group if the model's are that fine."""
    (rows, channels), dtype = shape, torch.bfloat16 if scheme == DENSE else FP8
    values = _zeros((rows, channels * dtype.itemsize), preview)
    scales = _zeros((rows, max(channels // GROUP, 1)), preview)
    if not preview:
        filled = RANDOM_BYTES // values.shape[1]
        # Any sign and mantissa, and an exponent low enough that the value lies within 2.
        values[:filled].random_(generator=generator).bitwise_and_(0xBF)
        scales[:filled].random_(126, 129, generator=generator)
    return HostTable(values.view(dtype), scales if scheme.block == (GROUP, GROUP) else None)


def _map(stored: Stored, preview: bool) -> Tensor:
    if preview:
        return torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    lead = stored.offset % mmap.ALLOCATIONGRANULARITY
    with stored.path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(), lead + stored.nbytes, access=mmap.ACCESS_READ, offset=stored.offset - lead
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(mapping, dtype=stored.dtype, count=stored.numel, offset=lead).view(
            stored.shape
        )


def _zeros(shape: tuple[int, int], preview: bool) -> Tensor:
    if preview:
        return torch.empty(shape, dtype=torch.uint8, device="meta")
    mapping = mmap.mmap(-1, shape[0] * shape[1], flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
    return torch.frombuffer(mapping, dtype=torch.uint8).view(shape)
