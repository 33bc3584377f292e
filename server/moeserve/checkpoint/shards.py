"""Which files of a checkpoint folder hold its weights."""

from pathlib import Path, PurePosixPath

from moeserve.checkpoint.json_file import read_json
from moeserve.errors import StartupError

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
OTHER_WEIGHT_FILES = ("*.bin", "*.pt", "*.pth", "*.gguf")


def weight_map(folder: Path) -> dict[str, str]:
    """The index's file for each tensor; empty where there is no index."""
    if not (folder / INDEX).exists():
        return {}
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise StartupError(f"{folder / INDEX} has no weight_map from tensor names to file names.")
    for name in set(files.values()):
        # Judged by name and not by where links lead, since the Hugging Face cache is made of links.
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
            raise StartupError(f"{folder / INDEX} names {name!r}, which is outside the checkpoint's folder.")
    return files


def shard_paths(folder: Path) -> list[Path]:
    """The files that the index names or, without one, the safetensors files that are there."""
    if names := sorted(set(weight_map(folder).values())):
        return [folder / name for name in names]
    return _found(folder)


def _found(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    return sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))


def has_weights(folder: Path) -> bool:
    paths = shard_paths(folder)
    return bool(paths) and all(path.is_file() for path in paths)


def require_weights(folder: Path) -> None:
    paths = shard_paths(folder)
    if missing := [path.name for path in paths if not path.is_file()]:
        if len(missing) == len(paths) and (other := next(filter(Path.is_file, _found(folder)), None)):
            raise StartupError(
                f"{folder} has {other.name} but none of the files that {INDEX} names, such as {missing[0]}: "
                "delete the index if it is left from another checkpoint."
            )
        raise StartupError(
            f"{folder} lacks {len(missing)} of its {len(paths)} weight files, such as {missing[0]}: "
            "download it again."
        )
    if paths:
        return
    if other := next((path for pattern in OTHER_WEIGHT_FILES for path in folder.glob(pattern)), None):
        raise StartupError(
            f"{folder} has {other.name} but no safetensors files, and only those can be loaded."
        )
    raise StartupError(
        f"{folder} has no safetensors files; --load-format dummy serves random weights instead."
    )
