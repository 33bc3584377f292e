"""Reads the JSON files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from moeserve.errors import StartupError
from moeserve_files import read_text


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one if there is no such file."""
    try:
        content = json.loads(read_text(path))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content
