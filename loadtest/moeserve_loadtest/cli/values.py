"""Parsers for the values of flags."""

import ast
import json
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, TypeVar

from moeserve_loadtest.results.result import LATENCIES

T = TypeVar("T")
MULTIPLES = {"": 1, "k": 1000, "K": 1024}
LONGEST_SIDE = 16_384
GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


def whole(text: str) -> int:
    """Takes 32000, 32,000, 32k, or 32K for 32,768."""
    digits = text.replace(",", "") if GROUPED_THOUSANDS.fullmatch(text) else text
    if not (match := re.fullmatch(r"(\d+)([kK]?)", digits.strip())):
        raise ArgumentTypeError(f"'{text}' is not a whole number")
    return int(match[1]) * MULTIPLES[match[2]]


def count(text: str) -> int:
    if (value := whole(text)) == 0:
        raise ArgumentTypeError("must be at least 1")
    return value


def output_length(text: str) -> int | None:
    """vLLM takes -1 for "as the file says"."""
    return None if text == "-1" else count(text)


def image_sizes(text: str) -> dict[tuple[int, int], float]:
    """The weight of each width and height. vLLM's form gives a height, a width and a number of frames."""
    if match := re.fullmatch(r"(\d+)[x×](\d+)", text.strip()):
        text = f"{{({int(match[2])}, {int(match[1])}, 1): 1}}"
    try:
        buckets = [
            (int(h), int(w), int(n), float(weight)) for (h, w, n), weight in ast.literal_eval(text).items()
        ]
        sizes = {
            (width, height): weight for height, width, frames, weight in buckets if weight and frames == 1
        }
    except (ValueError, SyntaxError, TypeError, AttributeError, OverflowError):
        raise ArgumentTypeError(
            f"'{text}' is neither WIDTHxHEIGHT nor {{(HEIGHT, WIDTH, 1): WEIGHT}}"
        ) from None
    if any(weight and frames != 1 for *_, frames, weight in buckets):
        raise ArgumentTypeError("video is not supported: each size must have 1 frame")
    valid = (
        0 < min(size) <= max(size) <= LONGEST_SIDE and 0 < weight < math.inf for size, weight in sizes.items()
    )
    if not (sizes and all(valid)):
        raise ArgumentTypeError(f"needs sides from 1 to {LONGEST_SIDE:,} pixels, and weights above 0")
    return sizes


def _number(expected: str, accepts: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not accepts(value):
            raise ArgumentTypeError(f"'{text}' is not {expected}")
        return value

    return parse


rate = _number("a number above 0, or inf", lambda value: value > 0)
fraction = _number("a number from 0 to 1", lambda value: 0 <= value <= 1)
positive = _number("a number above 0", lambda value: 0 < value < math.inf)
at_least_zero = _number("a number from 0 up", lambda value: 0 <= value < math.inf)
share = _number("at least 0 and under 1 (0 gives fixed lengths)", lambda value: 0 <= value < 1)
percent = _number("between 0 and 100", lambda value: 0 <= value <= 100)


def listed(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """Splits at commas, but not inside a number such as 32,000."""

    def parse_list(text: str) -> list[T]:
        pieces = re.split(r",(?!0\d\d\b)", text)
        return [parse(piece.strip().replace(",", "")) for piece in pieces if piece.strip()] or [parse(text)]

    return parse_list


def lengths(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    """A list of token counts, among which 8,192 may well be meant as one."""

    def parse_list(text: str) -> list[T]:
        found = listed(parse)(text)
        if len(found) == 2 and GROUPED_THOUSANDS.fullmatch(text) and text.count(",") == 1:
            raise ArgumentTypeError(
                f"'{text}' is ambiguous: write {text.replace(',', '')}, or {text.replace(',', ' ')}"
            )
        return found

    return parse_list


def latency_name(text: str) -> str:
    if text.lower() not in LATENCIES:
        raise ArgumentTypeError(f"'{text}' is not one of {', '.join(LATENCIES)}")
    return text.lower()


def objective(text: str) -> tuple[str, float]:
    name, _, limit = text.lower().partition(":")
    if name not in ("ttft", "tpot", "e2el") or not limit:
        raise ArgumentTypeError(f"'{text}' is not ttft:MS, tpot:MS or e2el:MS")
    return name, at_least_zero(limit)


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ArgumentTypeError("each must be KEY=VALUE")
    return key.strip(), value.strip()


def header(text: str) -> tuple[str, str]:
    name, value = pair(text)
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not (value.isascii() and value.isprintable()):
        raise ArgumentTypeError("a header's name and value must be printable ASCII")
    return name.lower(), value


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"is not valid JSON ({error})") from error
    if not isinstance(value, dict):
        raise ArgumentTypeError("must be a JSON object")
    return value
