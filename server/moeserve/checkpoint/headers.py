"""Where each tensor lies in a checkpoint's safetensors files."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch

from moeserve.checkpoint.hub import fetch_headers
from moeserve.checkpoint.shards import INDEX, has_weights, require_weights, shard_paths, weight_map
from moeserve.errors import StartupError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # exponents are only ever used as bytes
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
LARGEST_HEADER = 100_000_000  # the format's own limit
WEIGHT_SCALE = re.compile(r"(\.scale|weight_scale|scale_inv)$")
COMPARED_AT_ONCE = 16 << 20


@dataclass(slots=True)
class Stored:
    """A tensor on disk."""

    name: str
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    transposed: bool = False  # a matrix that lies on disk with its two axes swapped

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def reshaped(self, *shape: int) -> "Stored":
        return Stored(self.name, self.path, self.offset, self.dtype, shape)

    def expert(self, index: int, transposed: bool) -> "Stored":
        """One entry along the first axis."""
        offset, shape = self.offset + index * self.nbytes // self.shape[0], self.shape[1:]
        transposed = transposed and len(shape) == 2
        return Stored(
            self.name, self.path, offset, self.dtype, shape[::-1] if transposed else shape, transposed
        )

    def equals(self, other: "Stored") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with self.path.open("rb") as mine, other.path.open("rb") as theirs:
            mine.seek(self.offset)
            theirs.seek(other.offset)
            sizes = (min(left, COMPARED_AT_ONCE) for left in range(self.nbytes, 0, -COMPARED_AT_ONCE))
            return all(mine.read(size) == theirs.read(size) for size in sizes)

    def __str__(self) -> str:
        return f"{self.name} ({str(self.dtype).removeprefix('torch.')} {list(self.shape)})"


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read_headers(folder: Path) -> dict[str, Stored]:
    require_weights(folder)
    return _merged(folder, {path: _read_header(path) for path in shard_paths(folder)})


def list_tensors(name: str, folder: Path) -> dict[str, Stored] | None:
    """From the files in `folder`, or else from the hub, in which case their values cannot be read."""
    if has_weights(folder):
        return read_headers(folder)
    if (headers := fetch_headers(name, folder)) is None:
        return None
    files = {
        folder / file: [
            _located(key, _Entry(one.dtype, tuple(one.shape), one.data_offsets), folder / file, 0, math.inf)
            for key, one in header.tensors.items()
        ]
        for file, header in headers.items()
    }
    return _merged(folder, files)


def are_unquantized(names: Collection[str]) -> bool:
    return bool(names) and not any(map(WEIGHT_SCALE.search, names))


def _merged(folder: Path, files: dict[Path, list[Stored]]) -> dict[str, Stored]:
    index = weight_map(folder)
    tensors: dict[str, Stored] = {}
    for path, held in files.items():
        file = str(path.relative_to(folder))
        for stored in held:
            if stored.name in tensors and stored.name not in index:
                raise StartupError(f"{stored.name} is in both {tensors[stored.name].path.name} and {file}.")
            if stored.name not in tensors or index[stored.name] == file:
                tensors[stored.name] = stored
    if lost := next((name for name in index if name not in tensors), None):
        raise StartupError(f"{INDEX} puts {lost} in {index[lost]}, which does not hold it.")
    return tensors


def _read_header(path: Path) -> list[Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise StartupError(f"{path} is a Git LFS pointer and not the weights: run `git lfs pull`.")
            length = int.from_bytes(prefix, "little")
            if not 0 < length <= min(size - 8, LARGEST_HEADER):
                raise StartupError(f"{path} is cut short or is not a safetensors file: download it again.")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
        header.pop("__metadata__", None)
        decode = msgspec.json.Decoder(_Entry).decode
        return [_located(name, decode(entry), path, 8 + length, size) for name, entry in header.items()]
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StartupError(f"{path} has a damaged header ({error}): download it again.") from None


def _located(name: str, entry: _Entry, path: Path, data_start: int, file_size: float) -> Stored:
    if entry.dtype not in DTYPES:
        raise StartupError(f"{name} in {path.name} has the type {entry.dtype}, which is not supported.")
    start, stop = entry.data_offsets
    stored = Stored(name, path, data_start + start, DTYPES[entry.dtype], entry.shape)
    if min((start, *entry.shape)) < 0 or stop - start != stored.nbytes:
        raise StartupError(f"{path} has a damaged header: the size of {name} does not fit its shape.")
    if data_start + stop > file_size:
        raise StartupError(f"{path} is cut short, so it lacks {name}: download it again.")
    return stored
