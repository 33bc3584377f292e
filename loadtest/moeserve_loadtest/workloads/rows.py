"""Turns a JSONL, JSON or CSV file into rows with known field names, each able to say where it came from."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.textfiles import json_values, read_text

# Each field's spellings, best first, without case, spaces or punctuation.
SPELLINGS = {
    "prompt": ("prompt", "prompts", "question", "text", "input"),
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "session": ("sessionid", "conversationid"),
    "timestamp": ("timestamp",),
    "timestamp_ms": ("timestampms",),
    "input_length": ("inputlength", "inputlen", "inputtokens", "requesttokens", "contexttokens"),
    "output_tokens": (
        "outputtokens",
        "outputlength",
        "outputlen",
        "maxtokens",
        "maxcompletiontokens",
        "responsetokens",
        "generatedtokens",
    ),
    "hash_ids": ("hashids",),
}
CONTENT_FIELDS = {"prompt", "messages", "turns", "input_length"}
DELIMITERS = ",;\t|"
HEADER_SEARCH_LINES = 20
THOUSANDS_OR_DECIMAL = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
CODE_FENCE = re.compile(r"\A```\w*(\n.*\n)```\s*\Z", re.S)  # around text copied from a chat
SUMMARY_LABEL = re.compile(
    r"\W*((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|gesamt|average|avg|mean|合计|总计)\W*(\(.*\))?",
    re.I,
)
NUMBER_OR_FORMULA = re.compile(r"[-+\d\s.,'’%]+|=.*")


class Row(Struct):
    path: Path
    line: int
    fields: dict[str, Any]

    def error(self, problem: str) -> BenchError:
        return BenchError(f"{self.path}, line {self.line}: {problem}.")

    def count(self, name: str) -> int | None:
        if name not in self.fields:
            return None
        value = self._number(name, ambiguous_marks=".,")
        if value < 1 or value != int(value):
            raise self.error(f"{name} is {self.fields[name]!r}, not a whole number above 0")
        return int(value)

    def seconds(self, unit: float) -> float:
        """The row's timestamp: a number of `unit` seconds, or an ISO 8601 date and time."""
        if "timestamp_ms" in self.fields:
            return self._number("timestamp_ms", ambiguous_marks=".,") / 1000
        if "timestamp" not in self.fields:
            raise self.error("a timed trace needs a timestamp in every row")
        if ":" not in (text := str(self.fields["timestamp"]).strip()):
            return self._number("timestamp", ambiguous_marks=",") * unit
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            raise self.error(f"timestamp is {text!r}; write seconds, or 2026-01-31 23:59:59.5") from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

    def _number(self, name: str, ambiguous_marks: str) -> float:
        given = self.fields[name]
        text = re.sub(r"[\s'’]", "", str(given))
        if isinstance(given, str) and (match := THOUSANDS_OR_DECIMAL.fullmatch(text)):  # noqa: SIM102
            if match[1] in ambiguous_marks:
                raise self.error(f"{name} is {given!r}, which is ambiguous; write it with no thousands mark")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{name} is {given!r}, not a number")
        return value


def read_rows(path: Path, note: Callable[[str], None]) -> list[Row]:
    """`note` is told of each row that is left out."""
    text = CODE_FENCE.sub(r"\1", read_text(path))
    is_json = text.lstrip()[:1] in ("[", "{") or path.suffix.lower() in (".json", ".jsonl", ".ndjson")
    rows = list(_json_rows(path, text) if is_json else _csv_rows(path, text, note)) if text.strip() else []
    if not rows:
        raise BenchError(f"{path} holds no requests.")
    return rows


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    for line, value in json_values(path, text):
        for entry in _unwrap(value):
            if not isinstance(entry, dict | str):
                raise Row(path, line, {}).error(f"expected an object, found {str(entry)[:40]}")
            yield _row(path, line, entry.items() if isinstance(entry, dict) else [("prompt", entry)])


def _unwrap(value: Any) -> list[Any]:
    """Exports often hold their entries in a list under one key, such as "data"."""
    if not isinstance(value, dict):
        return [value]
    if isinstance(value.get("prompts"), list):
        return list(value["prompts"])
    lists = [item for item in value.values() if isinstance(item, list)]
    return lists[0] if len(lists) == 1 and not _names_content(value) else [value]


def _csv_rows(path: Path, text: str, note: Callable[[str], None]) -> Iterator[Row]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    lines = io.StringIO(text)
    header_line, header, delimiter = _find_header(path, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise Row(path, line, {}).error(
                    f"{len(cells)} cells under {len(header)} headers; quote any text that holds {delimiter!r}"
                )
            filled = [cell.strip() for cell in cells if cell.strip()]
            if _is_summary(filled):
                note(f"{path}, line {line}: left out the row, which sums up the others.")
            elif filled and cells != header:
                yield _row(path, line, zip(header, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise Row(path, line, {}).error(
            f"a quotation mark is out of place or never closed ({error})"
        ) from error


def _is_summary(cells: list[str]) -> bool:
    """A spreadsheet's total, subtotal or average: such a label beside nothing but numbers."""
    words = [cell for cell in cells if not NUMBER_OR_FORMULA.fullmatch(cell)]
    return len(words) == 1 < len(cells) and bool(SUMMARY_LABEL.fullmatch(words[0]))


def _find_header(path: Path, lines: Iterator[str]) -> tuple[int, list[str], str]:
    """Reads past titles and blank lines to the first line that names a prompt or its length."""
    for number, line in enumerate(itertools.islice(lines, HEADER_SEARCH_LINES), start=1):
        splits = {
            mark: next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in DELIMITERS
        }
        found = [(header, mark) for mark, header in splits.items() if _names_content(header)]
        if found:
            header, mark = max(found, key=lambda split: len(split[0]))
            # With one column, a comma is part of the prompt.
            return number, header, mark if len(header) > 1 else "\x1f"
    raise BenchError(f"{path}, line 1: found no header with a prompt or input_length column.")


def _row(path: Path, line: int, items: Iterable[tuple[str, Any]]) -> Row:
    row, given = Row(path, line, {}), dict[str, Any]()
    for name, value in items:
        if value is None or (isinstance(value, str) and not value.strip()):
            continue
        if (key := _plain(name)) in given and given[key] != value and _field(name):
            raise row.error(f"'{name.strip()}' is given twice, with different values")
        given[key] = value
    for field, spellings in SPELLINGS.items():
        if spelling := next((spelling for spelling in spellings if spelling in given), None):
            row.fields[field] = given[spelling]
    return row


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _field(name: str) -> str | None:
    return next((field for field, spellings in SPELLINGS.items() if _plain(name) in spellings), None)


def _names_content(names: Iterable[str]) -> bool:
    return any(_field(name) in CONTENT_FIELDS for name in names)
