"""Reads JSON files that people edit by hand."""

import json
from collections import Counter
from pathlib import Path
from typing import Any


def read_edited(path: Path) -> Any:
    """Takes any encoding that editors save. A repeated key is a ValueError, since one value would be lost."""
    return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given {count} times")
    return dict(pairs)
