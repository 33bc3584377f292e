"""The small JSON files that lie beside a checkpoint's weights."""

import json
from pathlib import Path
from typing import Any

from moeserve.errors import StartupError


def read_json_object(path: Path) -> dict[str, Any]:
    """A file that is not there is empty."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content
