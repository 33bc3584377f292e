"""Turns a flag's text into a value of its field's type."""

import json
import math
import re
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import inspect

SUFFIXES = {
    **{letter: 1000**power for power, letter in enumerate("kmgt", 1)},
    **{letter: 1024**power for power, letter in enumerate("KMGT", 1)},
}
TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
MAX_INTEGER = 2**63


def kind_of(annotation: Any) -> inspect.Type:
    """The type without its metadata, and without `| None`."""
    kind = inspect.type_info(annotation)
    if isinstance(kind, inspect.Metadata):
        kind = kind.type
    if isinstance(kind, inspect.UnionType):
        return next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    return kind


def read_value(given: Any, annotation: Any) -> Any:
    """`given` is text, a list of texts, or what a YAML file held. Raises ValueError with the cause."""
    try:
        return msgspec.convert(_interpret(given, kind_of(annotation)), annotation, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""this is not JSON, such as '{{"key": true}}' ({error})""") from None


def read_truth(given: Any) -> bool:
    if str(given).lower() not in TRUTH:
        raise ValueError(f"{given!r} is neither true nor false")
    return TRUTH[str(given).lower()]


def _interpret(given: Any, kind: inspect.Type) -> Any:
    if isinstance(kind, inspect.VarTupleType):
        return _read_list(given)
    if isinstance(kind, inspect.BoolType):
        return read_truth(given)
    if not isinstance(given, str):
        return given
    if isinstance(kind, inspect.IntType):
        return _read_integer(given)
    if isinstance(kind, inspect.FloatType):
        return _read_number(given)
    if isinstance(kind, inspect.DictType | inspect.StructType):
        return read_json(given)
    if isinstance(kind, inspect.LiteralType):
        return _read_choice(given, [str(value) for value in kind.values])
    return given


def _read_list(given: Any) -> Any:
    items = given if isinstance(given, list) else [given]
    # vLLM takes its CORS lists as JSON.
    is_json = len(items) == 1 and isinstance(items[0], str) and re.match(r'\[\s*["\]]', items[0])
    return read_json(items[0]) if is_json else items


def _read_integer(text: str) -> int:
    if text == "auto":
        return -1
    if match := re.fullmatch(r"([-+]?\d[\d_]{0,30}(?:\.\d{1,30})?(?:e\+?\d\d?)?)([kmgtKMGT]?)", text.strip()):
        value = Decimal(match[1]) * SUFFIXES.get(match[2], 1)
        if value == int(value) and abs(value) < MAX_INTEGER:
            return int(value)
    raise ValueError(f"{text!r} is not a whole number, such as 4096, 4k (4000) or 4K (4096)")


def _read_number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a number")


def _read_choice(text: str, choices: list[str]) -> str:
    if text.lower() not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
    return text.lower()
