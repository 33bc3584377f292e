"""Reads JSON files that people edit by hand."""

import json
from collections import Counter
from pathlib import Path
from typing import Any


def read_edited(path: Path) -> Any:
    """Takes any encoding that editors save. A repeated key is a ValueError, since one value would be lost."""
    return _with_dicts(json.loads(path.read_bytes(), object_pairs_hook=tuple), place="")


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
