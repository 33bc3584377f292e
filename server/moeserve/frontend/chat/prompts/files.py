"""Finds the chat template: in the flag, or in one of the places where checkpoints keep it."""

import os
from pathlib import Path
from typing import Any

from moeserve.checkpoint.json_file import read_json
from moeserve.errors import StartupError
from moeserve_files import read_text


def find_template(folder: Path, tokenizer_config: dict[str, Any], override: str | None) -> str | None:
    if override is not None:
        if os.path.exists(override):  # noqa: PTH110 - Path.exists raises if the text is too long for a name
            return _read(Path(override))
        if "{{" not in override and "{%" not in override:
            raise StartupError(f"--chat-template {override} is neither a file nor a Jinja template.")
        return override
    if (file := folder / "chat_template.jinja").is_file():
        return _read(file)
    template = tokenizer_config.get("chat_template")
    if template is None:
        template = read_json(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        named = {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        template = named.get("default", template)
    if template is not None and not isinstance(template, str):
        raise StartupError(
            f"{folder} has no default chat template that is text; give one with --chat-template."
        )
    return template


def special_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which templates use by name."""
    tokens = {name: value for name, value in tokenizer_config.items() if name.endswith("_token")}
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _read(file: Path) -> str:
    try:
        return read_text(file)
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"The chat template {file} cannot be read as UTF-8 text: {error}.") from None
