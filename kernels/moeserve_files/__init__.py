"""Reads and writes users' files, in the same way for the server, the kernels and the load tester."""

import itertools
import json
import secrets
import shutil
from collections import Counter
from pathlib import Path
from typing import Any


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Anything else is a UnicodeDecodeError."""
    return data.decode(json.detect_encoding(data))


def read_text(path: Path) -> str:
    return decode(path.read_bytes())


def read_json(path: Path) -> Any:
    """For files that people edit. A repeated key is a ValueError, since one of its values would be lost."""
    return _with_dicts(json.loads(read_text(path), object_pairs_hook=tuple), place="")


def _with_dicts(value: Any, place: str) -> Any:
    """Objects arrive as tuples of pairs, which still hold their repeats."""
    if isinstance(value, list):
        return [_with_dicts(item, place) for item in value]
    if not isinstance(value, tuple):
        return value
    for key, count in Counter(key for key, _ in value).items():
        if count > 1:
            raise ValueError(f"{key!r} is given {count} times{place}")
    return {key: _with_dicts(item, f" in {key!r}{place}") for key, item in value}


def write_atomic(path: Path, data: bytes, *, backup: bool = False) -> Path | None:
    """Writes the whole file or leaves the old one, and makes its folder.

    With `backup`, an old file with other content is set aside, and its new path is returned.
    """
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_bytes(data)
        return None
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, kept = path.with_name(f".{secrets.token_hex(8)}.partial"), None
    try:
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
            if backup and path.read_bytes() not in (data, b""):
                kept = set_aside(path)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return kept


def set_aside(path: Path) -> Path:
    """Renames a file to the first free one of NAME.~1~, NAME.~2~ and so on."""
    names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))
