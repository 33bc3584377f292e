"""Gives a call's arguments the types that its tool's schema asks for."""

from contextlib import suppress
from typing import Any, NamedTuple

from moeserve.frontend.chat.parsers import literals
from moeserve.frontend.chat.parsers.dialects import to_json
from moeserve.frontend.chat.parsers.scanner import Malformed
from moeserve.frontend.chat.schema.inspection import ALL_TYPES, Variant, allowed_types, type_of, variants

# The keys under which models put a call's arguments.
WRAPPERS = ("arguments", "parameters", "args", "input", "kwargs")


class Argument(NamedTuple):
    text: str
    is_json: bool  # else it stood bare between tags, and only the schema can tell 7 from "7"


class Signature:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        self._variants = variants(schema, schema) or [Variant((schema,))]
        self.keys = {key for variant in self._variants for key in variant.keys}

    def is_satisfied_by(self, arguments: dict[str, Argument]) -> bool:
        return any(variant.required.keys() <= arguments.keys() for variant in self._variants)

    def conform_object(self, text: str) -> str:
        """A JSON object, or a string that holds one. It stays as it was written if nothing is amiss."""
        text = _unquoted(text)
        given = literals.members(text)
        typed = self._typed(self._unwrapped(_json_arguments(given)))
        return text if typed == given else join_members(typed)

    def conform(self, arguments: dict[str, Argument]) -> str:
        return join_members(self._typed(self._unwrapped(arguments)))

    def _unwrapped(self, arguments: dict[str, Argument]) -> dict[str, Argument]:
        """Models sometimes pass the whole call, or all its arguments, as one argument."""
        keys = [key for key in arguments if key != "name" or key in self.keys]
        if len(keys) == 1 and keys[0] in WRAPPERS and keys[0] not in self.keys:
            with suppress(Malformed):
                inner = literals.members(_unquoted(literals.as_json(arguments[keys[0]].text)))
                if self.keys and inner.keys() <= self.keys:
                    return _json_arguments(inner)
        return arguments

    def _typed(self, arguments: dict[str, Argument]) -> dict[str, str]:
        candidates = self._variants
        if len(candidates) > 1:
            candidates = [variant for variant in candidates if self._fits(variant, arguments)] or candidates
        return {
            key: _typed(argument, allowed_types({"anyOf": [v.member(key) for v in candidates]}, self._root))
            for key, argument in arguments.items()
        }

    def _fits(self, variant: Variant, arguments: dict[str, Argument]) -> bool:
        """Tells the branches of a union apart by their required members and their constants."""
        if not variant.required.keys() <= arguments.keys():
            return False
        for key, argument in arguments.items():
            schema = variant.member(key)
            options = variants(schema, self._root)
            if options is not None and all(option.constants is not None for option in options):
                value = literals.load(_typed(argument, allowed_types(schema, self._root)))
                if not any(value in (option.constants or ()) for option in options):
                    return False
        return True


def join_members(members: dict[str, str]) -> str:
    return "{" + ", ".join(f"{to_json(key)}: {text}" for key, text in members.items()) + "}"


def _json_arguments(members: dict[str, str]) -> dict[str, Argument]:
    return {key: Argument(text, True) for key, text in members.items()}


def _unquoted(text: str) -> str:
    return literals.as_json(literals.load(text).strip() or "{}") if text.startswith('"') else text


def _typed(argument: Argument, types: frozenset[str]) -> str:
    """JSON text. A value that cannot have an allowed type is left for the client to refuse."""
    text = argument.text
    if not argument.is_json:
        return _read_bare(text, types) or to_json(text)
    value = literals.load(text)
    if value is None or type_of(value) in types:
        return text
    if isinstance(value, str):
        return _read_bare(value, types) or text
    return to_json(text) if "string" in types and not isinstance(value, list | dict) else text


def _read_bare(text: str, types: frozenset[str]) -> str | None:
    """The value that the text spells, unless it is meant as a string."""
    text, types = text.strip(), types or ALL_TYPES
    with suppress(Malformed):
        if "string" not in types:
            text = literals.as_json(text.lower() if text.lower() in ("true", "false", "null") else text)
        else:
            text = literals.PYTHON_WORDS.get(text, text)
        if type_of(literals.load(text)) in types - {"string"}:
            return text
    return None
