"""Reads text and JSON files as people and their programs save them."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeserve_files import decode
from moeserve_loadtest.errors import BenchError

BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def read_text(path: Path) -> str:
    """The file's text, with LF line ends."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    if data.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise BenchError(f"{path} is a workbook, an archive or a Parquet file: save it as CSV or JSONL.")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BenchError(
            f"{path}, line {line}: the text is not valid {error.encoding.upper()}; save the file as UTF-8."
        ) from error
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line: one a line, spread over several lines, or the items of an array.

    `json` parses every value. It reports no positions, so this steps from one value to the next itself.
    """
    decoder = json.JSONDecoder(strict=False)
    position, counted, line, array_line = 0, 0, 1, None
    while (position := _skip(text, position)) < len(text):
        line += text.count("\n", counted, position)
        counted = position
        if text[position] == ("[" if array_line is None else "]"):
            array_line = line if array_line is None else None
            position += 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            within = f", in the entry that starts on line {line}" if error.lineno != line else ""
            reason = error.msg.removesuffix(" at").removesuffix(" starting")
            raise BenchError(
                f"{path}, line {error.lineno}: invalid JSON at column {error.colno}{within} ({reason})."
            ) from error
        yield line, value
    if array_line is not None:
        raise BenchError(f"{path}, line {array_line}: the JSON array is never closed; is the file cut short?")


def _skip(text: str, position: int) -> int:
    gap = BETWEEN_VALUES.match(text, position)
    return gap.end() if gap else position
