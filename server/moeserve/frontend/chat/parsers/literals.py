"""From a value as a model writes it, in JSON or in Python's syntax, to JSON text."""

import re
from typing import Any

import msgspec

from moeserve.frontend.chat.parsers.dialects import to_json
from moeserve.frontend.chat.parsers.scanner import Malformed

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_TOKEN = re.compile(
    r"""(?P<quote>\"\"\"|'''|"|')(?P<string>(?:\\.|[^\\])*?)(?:(?P=quote)|(?P<unclosed>\\?\Z))"""
    r"|(?P<word>[^\W\d][\w-]*+)(?P<equals>\s*+=)?"
    r"|(?P<spare_comma>,\s*+(?=[\]})]))"
    r"|(?P<grouping>\([^,()]++\))"
    r"|[()]",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", re.DOTALL)
_CONTROLS = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}


def load(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise Malformed from error


def members(text: str) -> dict[str, str]:
    """The members of a JSON object, each as it was written, so that no number loses digits."""
    if not text.lstrip().startswith("{"):
        raise Malformed
    return {
        key: bytes(raw).decode()
        for key, raw in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items()
    }


def as_json(text: str) -> str:
    """Also takes Python's literals, raw line breaks in strings, and a comma after the last item."""
    try:
        load(text)
    except Malformed:
        text = _TOKEN.sub(_translate, text)
        load(text)
    return text.strip()


def _translate(token: re.Match[str]) -> str:
    if token["unclosed"] is not None or token["grouping"]:
        raise Malformed
    if token["quote"]:
        return to_json(_unescape(token["string"]))
    if word := token["word"]:
        return f"{to_json(word)}:" if token["equals"] else PYTHON_WORDS.get(word, word)
    return "" if token["spare_comma"] else "[" if token[0] == "(" else "]"


def _unescape(text: str) -> str:
    codes = set(_ESCAPE.findall(text))
    unknown = {code for code in codes if len(code) == 1} - {*_CONTROLS, *"\\\"'/"}
    # In "\d+" the backslash is plainly meant. In "C:\new\dir" nobody can tell what "\n" is.
    if unknown and not codes.isdisjoint([*_CONTROLS, "\\"]):
        raise Malformed

    def decode(escape: re.Match[str]) -> str:
        code = escape[1]
        return (
            escape[0]
            if code in unknown
            else chr(int(code[1:], 16))
            if code[1:]
            else _CONTROLS.get(code, code)
        )

    try:
        return _ESCAPE.sub(decode, text).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeError as error:
        raise Malformed from error
