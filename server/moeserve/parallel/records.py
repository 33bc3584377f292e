"""The files of expert parallelism: recorded loads, recorded steps and placements."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from moeserve.config.parallel import ParallelSettings
from moeserve.errors import StartupError
from moeserve.parallel.placement import Placement
from moeserve_kernels.edited_json import read_edited

VERSION = 1
LOAD_NAME = "expert-load-{rank}.json"
STEPS_NAME = "expert-steps-{rank}.safetensors"

Counts = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]], msgspec.Meta(min_length=1)]
Content = TypeVar("Content")


class LayerLoad(msgspec.Struct):
    """Where the tokens of one data-parallel rank went."""

    experts: Counts
    ranks: Counts


class LoadFile(msgspec.Struct):
    layers: dict[str, LayerLoad]
    version: int = VERSION


class PlacementFile(msgspec.Struct):
    layers: dict[str, list[Counts]]  # the experts that each rank holds
    version: int = VERSION


def write_json(path: Path, content: LoadFile | PlacementFile) -> None:
    _write_whole(path, msgspec.json.encode(content) + b"\n")


def remove_other_ranks(folder: Path, ranks: int) -> None:
    """An earlier run on more ranks leaves files that would be read as this run's."""
    for name in (LOAD_NAME, STEPS_NAME):
        for path in folder.glob(name.format(rank="*")):
            rank = path.stem.rpartition("-")[2]
            if rank.isdecimal() and path.name == name.format(rank=int(rank)) and int(rank) >= ranks:
                path.unlink(missing_ok=True)


def read_loads(paths: Iterable[Path]) -> dict[str, list[int]]:
    """Tokens for each layer's experts, summed over load files and folders of them."""
    totals: dict[str, list[int]] = {}
    for path in _files(paths, LOAD_NAME):
        for name, layer in _read_json(path, LoadFile, "a recorded load").layers.items():
            so_far = totals.get(name, [0] * len(layer.experts))
            if len(so_far) != len(layer.experts):
                raise StartupError(f"{path} was recorded with another model than the files before it.")
            totals[name] = [a + b for a, b in zip(so_far, layer.experts, strict=True)]
    return totals


def read_placements(path: Path, ranks: int) -> dict[str, Placement]:
    layers = _read_json(path, PlacementFile, "an expert placement").layers
    for name, held in layers.items():
        if len(held) != ranks:
            raise StartupError(f"{path} places experts on {len(held)} ranks, but {ranks} share them here.")
        present = set().union(*held)
        if absent := set(range(len(present))) - present:
            raise StartupError(f"{path} gives expert {min(absent)} of {name} to no rank.")
    return {name: Placement(held) for name, held in layers.items()}


def given_placements(parallel: ParallelSettings) -> dict[str, Placement] | None:
    """Those of `--expert-placement`, if it is set."""
    if parallel.expert_placement is None:
        return None
    return read_placements(Path(parallel.expert_placement), parallel.world_size)


def write_steps(path: Path, steps: Mapping[str, np.ndarray]) -> None:
    """`steps` has int32 [steps, experts] for each layer: the tokens that each step sent to each expert."""
    _write_whole(path, safetensors.numpy.save(dict(steps), {"version": str(VERSION)}))


def read_steps(paths: Iterable[Path]) -> list[dict[str, np.ndarray]]:
    """What `write_steps` was given, for each file. Ranks that share experts number their steps alike."""
    return list(map(_recording, _files(paths, STEPS_NAME)))


def files_by_run(paths: Iterable[Path]) -> list[list[Path]]:
    """A run has one recording of steps for each rank, so a file name that comes again is another run's."""
    by_name: dict[str, list[Path]] = {}
    for path in _files(paths, STEPS_NAME):
        by_name.setdefault(path.name, []).append(path)
    return [list(filter(None, run)) for run in zip_longest(*by_name.values())]


def _recording(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            _check_version(path, (file.metadata() or {}).get("version"), "a recording of steps")
            return {name: _counts(file, name, path) for name in file.offset_keys()}
    except (OSError, safetensors.SafetensorError) as error:
        raise StartupError(f"Cannot read {path} as a recording of steps: {error}.") from error


def _counts(file: Any, name: str, path: Path) -> np.ndarray:
    stored = file.get_slice(name)
    if stored.get_dtype() in ("I32", "I64") and len(stored.get_shape()) == 2:
        counts = file.get_tensor(name)
        if (counts >= 0).all():
            return counts
    raise StartupError(f"{path} is not a recording of steps: {name} is not a table of counts.")


def _files(paths: Iterable[Path], name: str) -> list[Path]:
    files, pattern = [], name.format(rank="*")
    for path in paths:
        found = sorted(path.glob(pattern)) if path.is_dir() else [path]
        if not found:
            raise StartupError(f"{path} holds no {pattern}.")
        files += found
    return list({file.resolve(): file for file in files}.values())  # one that is named twice counts once


def _read_json(path: Path, kind: type[Content], what: str) -> Content:
    try:
        content = read_edited(path)
        _check_version(path, content.get("version") if isinstance(content, dict) else None, what)
        return msgspec.convert(content, kind, strict=False)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartupError(f"{path} is not {what}: {error}.") from error


def _check_version(path: Path, version: object, what: str) -> None:
    if version is None:
        raise StartupError(f"{path} is not {what}: it has no version.")
    if version not in (VERSION, str(VERSION)):
        raise StartupError(f"{path} has version {version}, and this release reads only version {VERSION}.")


def _write_whole(path: Path, data: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(data)
    partial.replace(path)
