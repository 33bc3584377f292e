"""Parses the regular expressions of JSON Schema, which are ECMAScript's."""

import re
from typing import Any

from moeserve.frontend.chat.schema.errors import Unenforceable

Ranges = tuple[tuple[int, int], ...]  # of code points, with both ends
# In sequence: ("set", Ranges), ("either", (Terms, ...)), ("repeat", Terms, least, most or None),
# ("ahead", Terms, is_positive), ("start",) and ("end",).
Terms = tuple[tuple[Any, ...], ...]

LAST = 0x10FFFF
ANY: Ranges = ((0, LAST),)

# A character class, an escape, the opening of a group, a count, or any other character.
TOKEN = re.compile(
    r"\[(?:\\.|[^\]\\])*+\]|\\(?:[pPu]\{[^}]{1,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|.)"
    r"|\((?:\?(?:[:=!]|<[=!]|P?<\w+>))?|\{[0-9]{1,9}(?:,[0-9]{0,9})?\}|.",
    re.DOTALL,
)
CLASS_TOKEN = re.compile(
    r"\\(?:[pPu]\{[^}]{1,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[a-zA-Z]|.)|.", re.DOTALL
)

_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": ((0x2000, 0x200A), *((ord(space), ord(space)) for space in _SPACES)),
}
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Terms:
    tokens = TOKEN.findall(pattern)[::-1]
    terms = _alternatives(tokens)
    if tokens:
        raise Unenforceable("it closes a group that is not open")
    return terms


def literal(text: str) -> Terms:
    return (("start",), *(("set", ((ord(letter), ord(letter)),)) for letter in text), ("end",))


def write_ranges(ranges: Ranges) -> str:
    """A character class in the syntax of Rust's regex crate."""
    excluded = (*_complement(ranges), (0xD800, 0xDFFF))
    # llguidance lets quotes and backslashes into any class that has all control characters, so give up NUL.
    if any(low <= ord(escaped) <= high for low, high in excluded for escaped in '"\\'):
        excluded += ((0, 0),)
    scalars = _complement(excluded)
    items = (f"\\x{{{low:x}}}" + (f"-\\x{{{high:x}}}" if high > low else "") for low, high in scalars)
    return f"[{''.join(items)}]" if scalars else r"[^\s\S]"


def ranges_of(token: str) -> Ranges:
    """For a token that stands for one character."""
    if token[0] == "[" and len(token) > 1:
        return _class(token[1:-1])
    if token[0] != "\\" or len(token) == 1:
        return ((ord(token), ord(token)),)
    code = token[1]
    if code.lower() in _CLASSES:
        return _CLASSES[code] if code.islower() else _complement(_CLASSES[code.lower()])
    if re.fullmatch(r"[ux]\{?[0-9a-fA-F]{1,5}\}?", token[1:]):
        point = int(token[2:].strip("{}"), 16)
    elif code == "c" and len(token) == 3:
        point = ord(token[2]) % 32
    elif code.isalnum() and code not in _CONTROLS:
        raise Unenforceable(f"it uses {token}")
    else:
        point = _CONTROLS.get(code, ord(code))
    return ((point, point),)


def _alternatives(tokens: list[str]) -> Terms:
    options: list[list[tuple[Any, ...]]] = [[]]
    while tokens and tokens[-1] != ")":
        token, terms = tokens.pop(), options[-1]
        if token == "|":
            options.append([])
        elif token in _COUNTS or (token[0] == "{" and len(token) > 1):
            if not terms:
                raise Unenforceable("it repeats nothing")
            terms.append(("repeat", (terms.pop(),), *_count(token)))
            if tokens[-1:] == ["?"]:  # laziness does not change what matches
                tokens.pop()
        elif token[0] == "(":
            terms.append(_group(token, tokens))
        elif token in "^$":
            terms.append(("start",) if token == "^" else ("end",))
        else:
            terms.append(("set", _complement(((10, 10),)) if token == "." else ranges_of(token)))
    return tuple(options[0]) if len(options) == 1 else (("either", tuple(map(tuple, options))),)


def _count(token: str) -> tuple[int, int | None]:
    if token in _COUNTS:
        return _COUNTS[token]
    bounds = token[1:-1].split(",")
    return int(bounds[0]), int(bounds[-1]) if bounds[-1] else None


def _group(opening: str, tokens: list[str]) -> tuple[Any, ...]:
    if opening in ("(?<=", "(?<!"):
        raise Unenforceable("it looks behind")
    body = _alternatives(tokens)
    if not tokens:
        raise Unenforceable("it leaves a group open")
    tokens.pop()
    return ("ahead", body, opening == "(?=") if opening in ("(?=", "(?!") else ("either", (body,))


def _class(body: str) -> Ranges:
    tokens = CLASS_TOKEN.findall(body.removeprefix("^"))[::-1]
    ranges: list[tuple[int, int]] = []
    while tokens:
        first = ranges_of(tokens.pop())
        if len(tokens) > 1 and tokens[-1] == "-" and len(first) == len(last := ranges_of(tokens[-2])) == 1:
            (low, low_end), (high_start, high) = first[0], last[0]
            if low == low_end and high == high_start:
                if low > high:
                    raise Unenforceable("it has a range that runs backwards")
                first = ((low, high),)
                del tokens[-2:]
        ranges += first
    return _complement(tuple(ranges)) if body.startswith("^") else tuple(ranges)


def _complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in (*sorted(ranges), (LAST + 1, LAST + 1)):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)
