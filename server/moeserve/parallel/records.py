"""The files of expert parallelism: recorded loads, recorded steps and placements."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from moeserve.config.parallel import ParallelSettings
from moeserve.errors import StartupError
from moeserve.parallel.placement import Placement
from moeserve_files import read_json, set_aside, write_atomic

log = logging.getLogger(__name__)

VERSION = 1
LOAD_NAME = "expert-load-{rank}.json"
STEPS_NAME = "expert-steps-{rank}.safetensors"

Counts = Annotated[list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]], msgspec.Meta(min_length=1)]
Content = TypeVar("Content")
Steps = dict[str, np.ndarray]  # for each layer, [steps, experts]: the tokens sent to each expert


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


def write_placements(path: Path, placements: Mapping[str, Placement]) -> Path | None:
    """Returns where the file that was there is kept."""
    content = PlacementFile({name: list(map(list, placement.held)) for name, placement in placements.items()})
    return write_atomic(path, msgspec.json.encode(content) + b"\n", backup=True)


def add_load(path: Path, layers: dict[str, LayerLoad]) -> None:
    """Adds counts to those in the file. One that they do not fit, as another model's, is set aside."""
    try:
        earlier = _read_json(path, LoadFile, "a recorded load").layers if path.exists() else {}
        fits = not earlier or _sizes(earlier) == _sizes(layers)
    except StartupError:
        earlier, fits = {}, False
    if earlier and fits:
        layers = {
            name: LayerLoad(
                _sum(layer.experts, earlier[name].experts), _sum(layer.ranks, earlier[name].ranks)
            )
            for name, layer in layers.items()
        }
    if kept := write_atomic(path, msgspec.json.encode(LoadFile(layers)) + b"\n", backup=not fits):
        log.warning("%s held no load of this model and layout, and is kept as %s.", path, kept.name)


def _sizes(layers: dict[str, LayerLoad]) -> dict[str, tuple[int, int]]:
    return {name: (len(layer.experts), len(layer.ranks)) for name, layer in layers.items()}


def _sum(one: list[int], other: list[int]) -> list[int]:
    return [a + b for a, b in zip(one, other, strict=True)]


def set_aside_steps(folder: Path, rank: int, ranks: int) -> None:
    """Those of this rank, and of ranks that an earlier run had besides, which would pass for this run's."""
    for path in sorted(folder.glob(STEPS_NAME.format(rank="*"))):
        if (owner := _rank_in(path, STEPS_NAME)) is not None and (owner == rank or owner >= ranks):
            with contextlib.suppress(FileNotFoundError):  # another rank was first
                log.info("The earlier %s is kept as %s.", path, set_aside(path).name)


def _rank_in(path: Path, name: str) -> int | None:
    rank = path.stem.rpartition("-")[2]
    return int(rank) if rank.isdecimal() and path.name == name.format(rank=int(rank)) else None


def load_files(paths: Iterable[Path]) -> list[Path]:
    return _files(paths, LOAD_NAME)


def read_loads(paths: Iterable[Path]) -> dict[str, list[int]]:
    """Tokens for each layer's experts, summed over load files and folders of them."""
    totals: dict[str, list[int]] = {}
    for path in load_files(paths):
        for name, layer in _read_json(path, LoadFile, "a recorded load").layers.items():
            so_far = totals.get(name, [0] * len(layer.experts))
            if len(so_far) != len(layer.experts):
                raise StartupError(f"{path} was recorded with another model than the files before it.")
            totals[name] = _sum(so_far, layer.experts)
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


def write_steps(path: Path, steps: Steps) -> None:
    write_atomic(path, safetensors.numpy.save(steps, {"version": str(VERSION)}))


def read_steps(paths: Iterable[Path]) -> dict[Path, Steps]:
    """What `write_steps` was given, for each file. Ranks that share experts number their steps alike."""
    return {path: _recording(path) for path in _files(paths, STEPS_NAME)}


def by_run(recordings: Mapping[Path, Steps]) -> list[tuple[Steps, ...]]:
    """A run has one recording for each rank, so a rank that comes again is another run's."""
    by_rank: dict[int | None, list[Steps]] = {}
    for path, steps in recordings.items():
        rank = _rank_in(path, STEPS_NAME)
        if rank is None and len(recordings) > 1:
            name = STEPS_NAME.format(rank="RANK")
            raise StartupError(f"Cannot tell which rank recorded {path}: name it {name}.")
        by_rank.setdefault(rank, []).append(steps)
    if len(set(map(len, by_rank.values()))) > 1:
        found = ", ".join(f"{len(runs)} of rank {rank}" for rank, runs in by_rank.items())
        raise StartupError(f"Every run in the traces needs the same ranks, but the recordings are {found}.")
    return list(zip(*by_rank.values(), strict=True))


def _recording(path: Path) -> Steps:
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
    return list({os.path.realpath(file): file for file in files}.values())  # one named twice counts once


def _read_json(path: Path, kind: type[Content], what: str) -> Content:
    try:
        content = read_json(path)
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
