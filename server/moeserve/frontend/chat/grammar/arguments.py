"""The grammar of one tool's arguments: a JSON object, or a tag for each."""

from typing import Any

from moeserve.frontend.chat.conversation import Tool
from moeserve.frontend.chat.grammar.lark import Lark
from moeserve.frontend.chat.parsers.dialects import Parameters, to_json
from moeserve.frontend.chat.parsers.parameters import KEY
from moeserve.frontend.chat.schema.errors import Unenforceable
from moeserve.frontend.chat.schema.inspection import Schema, Variant, allowed_types, variants
from moeserve.frontend.chat.schema.rewriting import standalone

_STRUCTURE = {"type", "$ref", "$defs", "allOf", "anyOf"}
_MEMBERS = {*_STRUCTURE, "properties", "required", "additionalProperties"}
_MAX_UNORDERED = 64  # members of a JSON object
_MAX_UNORDERED_DEPTH = 2


class ArgumentsGrammar:
    """Arguments may come in any order: under a fixed one, a model that skips ahead could never go back.

    A strict tool whose arguments are all required keeps the schema's order, as OpenAI promises.
    """

    def __init__(self, lark: Lark, tool: Tool) -> None:
        assert tool.parameters is not None
        self.text_parameters: set[str] = set()  # the ones that `as_tags` writes bare, not as JSON
        self._lark = lark
        self._root = tool.parameters
        self._strict = bool(tool.strict)
        found = variants(self._root, self._root)
        self._variants = [variant for variant in found or () if _is_possible(variant)]

    def as_json(self) -> str:
        variant = self._variants[0] if len(self._variants) == 1 else None
        return (variant and self._object(variant, 0)) or self._lark.json(self._root, not self._strict)

    def as_tags(self, form: Parameters) -> str:
        if not self._variants:
            raise Unenforceable("its parameters have too many alternatives, or none")
        by_key: dict[str, list[Schema]] = {}
        for variant in self._variants:
            if self._strict and (keyword := _other_keyword(variant)):
                raise Unenforceable(f"this model's calls cannot be held to `{keyword}`")
            for key, schema in _members(variant).items():
                if not KEY.fullmatch(key):
                    raise Unenforceable(f"this model cannot write the parameter {key!r}")
                by_key.setdefault(key, []).append(schema)
        self.text_parameters = {key for key, schemas in by_key.items() if all(map(self._is_text, schemas))}
        return self._lark.any_of([self._tags(form, variant, list(by_key)) for variant in self._variants])

    def _tags(self, form: Parameters, variant: Variant, all_keys: list[str]) -> str:
        lark = self._lark
        start, gap = lark.literal(form.start), lark.literal(form.gap)
        members = {
            key: f"{start} {lark.literal(key)} {self._value(form, schema, key in self.text_parameters)} {gap}"
            for key, schema in _members(variant).items()
        }
        extra = None
        if _is_open(variant):
            schema = variant.member(None)
            key = lark.terminal(f"/{KEY.pattern[:-1]}+/" + "".join(f" & ~{lark.quoted(k)}" for k in all_keys))
            is_text = not self._strict and self._is_text(schema)
            extra = f"{start} {key} {self._value(form, schema, is_text)} {gap}"
        if extra is None and self._keeps_order(variant):
            return " ".join(members.values()) or '""'
        return self._in_any_order(members, variant, "", extra)

    def _keeps_order(self, variant: Variant) -> bool:
        return self._strict and _members(variant).keys() == variant.required.keys()

    def _in_any_order(
        self, members: dict[str, str], variant: Variant, separator: str, extra: str | None = None
    ) -> str:
        required = [rule for key, rule in members.items() if key in variant.required]
        optional = [rule for key, rule in members.items() if key not in variant.required]
        return self._lark.unordered(required, optional, extra, separator)

    def _is_text(self, schema: Schema) -> bool:
        """Bare text cannot be held to a pattern or a length, and cannot tell "7" from 7."""
        types = allowed_types(schema, self._root)
        if not self._strict:
            return "string" in types
        if self._options(schema):
            return True
        found = variants(schema, self._root) or [Variant(())]
        is_plain = all(part.keys() <= _STRUCTURE for variant in found for part in variant.parts)
        return is_plain and types - {"null"} == {"string"}

    def _options(self, schema: Schema) -> list[str]:
        """The values of a schema that is just a list of strings."""
        found = variants(schema, self._root) or []
        keywords = [key for variant in found for part in variant.parts for key in part.keys() - _STRUCTURE]
        if len(found) != 1 or keywords not in (["enum"], ["const"]):
            return []
        options = found[0].constants or []
        return options if "string" in found[0].types and all(isinstance(o, str) for o in options) else []

    def _value(self, form: Parameters, schema: Schema, is_text: bool) -> str:
        lark = self._lark
        text_start, end = form.text_key_end + form.padding, form.padding + form.end
        json_start = form.json_key_end + form.padding
        if not is_text:
            return f"{lark.literal(json_start)} {self._json(schema)} {lark.literal(end)}"
        if options := self._options(schema):
            choice = lark.any_of([lark.literal(option + end) for option in options])
            return f"{lark.literal(text_start)} {choice}"
        text = f"{lark.literal(text_start)} {lark.text_through(form.end)}"
        if json_start == text_start or not (others := allowed_types(schema, self._root) - {"string"}):
            return text
        value = self._json({"allOf": [schema, {"type": sorted(others)}]})
        return lark.any_of([text, f"{lark.literal(json_start)} {value} {lark.literal(end)}"])

    def _json(self, schema: Schema, depth: int = 0) -> str:
        if rule := self._unordered(schema, depth):
            return rule
        document = standalone(schema, self._root)
        self._lark.budget.spend_on_text(to_json(document))  # each has its own copy of the definitions
        return self._lark.json(document, not self._strict)

    def _unordered(self, schema: Schema, depth: int) -> str | None:
        """A plain object, or a list of them. Anything else is left to llguidance, which fixes the order."""
        found = variants(schema, self._root) or []
        if len(found) != 1 or depth > _MAX_UNORDERED_DEPTH:
            return None
        lark, [variant] = self._lark, found
        if variant.types == {"object"}:
            return self._object(variant, depth + 1) if _is_possible(variant) else None
        if variant.types != {"array"} or any(part.keys() - _STRUCTURE - {"items"} for part in variant.parts):
            return None
        item = self._unordered({"allOf": [part.get("items", True) for part in variant.parts]}, depth + 1)
        return item and lark.rule(f'"[" ({lark.space} {item} ("," {lark.space} {item})*)? {lark.space} "]"')

    def _object(self, variant: Variant, depth: int) -> str | None:
        lark = self._lark
        is_plain = len(variant.keys) <= _MAX_UNORDERED and not _other_keyword(variant)
        if not is_plain or _is_open(variant) or self._keeps_order(variant):
            return None
        lark.budget.spend(10 * len(variant.keys))
        members = {
            key: f'{lark.space} {lark.literal(to_json(key))} ":" " "? {self._json(schema, depth)}'
            for key, schema in _members(variant).items()
        }
        return lark.rule(f'"{{" {self._in_any_order(members, variant, ",")} {lark.space} "}}"')


def _members(variant: Variant) -> dict[str, Any]:
    return {key: schema for key in variant.keys if not _is_false(schema := variant.member(key))}


def _is_false(schema: Schema) -> bool:
    return not allowed_types(schema, None)


def _is_possible(variant: Variant) -> bool:
    return "object" in variant.types and not any(_is_false(variant.member(key)) for key in variant.required)


def _is_open(variant: Variant) -> bool:
    """A schema that lists its members and says nothing of others is taken to want no others."""
    asks = any(part.keys() & {"additionalProperties", "patternProperties"} for part in variant.parts)
    lists = any("properties" in part for part in variant.parts)
    return variant.member(None) is not False and (asks or not lists)


def _other_keyword(variant: Variant) -> str | None:
    found = (key for part in variant.parts for key in part.keys() - _MEMBERS if part[key] != {})
    return min(found, default=None)
