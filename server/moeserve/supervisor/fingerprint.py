"""Digests of the files that all nodes must hold alike: ranks with different ones would reply wrongly."""

import hashlib
import os
from pathlib import Path
from typing import Any

import msgspec

from moeserve.checkpoint.json_file import read_json
from moeserve.checkpoint.shards import shard_paths
from moeserve.config import Settings

_SAMPLES, _SAMPLE_BYTES = 4, 2**14
_OF_THE_COPY = ("_name_or_path", "transformers_version")


def fingerprint(settings: Settings, folder: Path) -> dict[str, str]:
    """By what an error calls each. The weights are only sampled, which tells a fine-tune from its base."""
    config = read_json(folder / "config.json")
    shards = [] if settings.model.load_format == "dummy" else shard_paths(folder)
    placement = settings.parallel.expert_placement
    return {
        "config.json": _digest({key: value for key, value in config.items() if key not in _OF_THE_COPY}),
        "weight files": _digest([_sample(path) for path in shards if path.is_file()]),
        "--expert-placement": _digest(placement and read_json(Path(os.path.expanduser(placement)))),
    }


def _sample(path: Path) -> tuple[int, str]:
    size, digest = path.stat().st_size, hashlib.sha256()
    with path.open("rb") as file:
        for index in range(_SAMPLES):
            file.seek(max(size - _SAMPLE_BYTES, 0) * index // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
    return size, digest.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
