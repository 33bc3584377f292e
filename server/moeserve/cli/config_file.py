"""Reads `--config FILE.yaml`: a mapping from flag names to values."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from moeserve.errors import StartupError
from moeserve_files import read_text


def read_config_file(path: str) -> dict[str, Any]:
    """Scalars stay text, as on the command line: YAML would read the key `0123` as 83. A blank is None."""
    try:
        text = read_text(Path(os.path.expanduser(path)))
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{path} must hold lines such as `max-model-len: 32K`.")
        return _read_entries(root, path)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(f"{path} is not valid YAML{line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise StartupError(f"{path} must be UTF-8 text, with values that JSON could hold too.") from None


def _read_entries(root: yaml.MappingNode, path: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, node in root.value:
        name = str(key.value).lstrip("-").replace("_", "-")
        if name in entries:
            raise StartupError(f"{path} sets {name} twice; the second is at line {key.start_mark.line + 1}.")
        entries[name] = _read_node(node)
    return entries


def _read_node(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_read_node(item) for item in node.value]
    return json.dumps(yaml.safe_load(yaml.serialize(node)))
