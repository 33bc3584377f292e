"""Negates normalised schemas, and proves them disjoint. `not`, `if` and `oneOf` all come down to these."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from moeserve.frontend.chat.schema import patterns
from moeserve.frontend.chat.schema.errors import Budget, Unenforceable
from moeserve.frontend.chat.schema.inspection import (
    ALL_TYPES,
    Schema,
    Variant,
    allowed_types,
    constants,
    declared_types,
    follow,
    type_of,
    variants,
)

_MAX_DEPTH = 12
# For each bound: the type that it concerns, the opposite bound, and how far that lies from it.
_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
TYPE_OF_KEYWORD = {
    **{keyword: bound[0] for keyword, bound in _BOUNDS.items()},
    "multipleOf": "number",
    **dict.fromkeys(("pattern", "format"), "string"),
    **dict.fromkeys(("items", "prefixItems", "uniqueItems", "unevaluatedItems"), "array"),
    **dict.fromkeys(("contains", "minContains", "maxContains"), "array"),
    **dict.fromkeys(("properties", "patternProperties", "additionalProperties", "required"), "object"),
    **dict.fromkeys(("propertyNames", "unevaluatedProperties"), "object"),
}


def applies(keyword: str, types: frozenset[str]) -> bool:
    concerned = TYPE_OF_KEYWORD.get(keyword)
    return concerned is None or concerned in types or (concerned == "number" and "integer" in types)


class SchemaLogic:
    def __init__(self, definitions: dict[str, Schema], budget: Budget) -> None:
        self.root = {"$defs": definitions}
        self._budget = budget

    def variants(self, schema: Schema) -> list[Variant]:
        """With too many, one that allows anything stands for them."""
        found = variants(schema, self.root)
        self._budget.spend(4096 if found is None else 1 + sum(len(variant.parts) for variant in found))
        return [Variant(())] if found is None else found

    def disjoint(self, first: list[Variant], second: list[Variant], depth: int = 0) -> bool:
        """True only if no value is valid under both."""
        return all(self._disjoint(one, other, depth) for one, other in product(first, second))

    def _disjoint(self, one: Variant, other: Variant, depth: int) -> bool:
        self._budget.spend()
        types = one.types & other.types
        for values, others in ((one.constants, other.constants), (other.constants, one.constants)):
            if values is not None:
                self._budget.spend(len(values) * len(others or ()) // 64)
                types &= {type_of(value) for value in values if others is None or value in others}
        if types != {"object"} or depth > 3:
            return not types
        return any(
            self.disjoint(self.variants(one.member(key)), self.variants(other.member(key)), depth + 1)
            for key in one.required | other.required
        )

    def negate(self, schema: Schema, given: Schema, depth: int = 0) -> Schema:
        """Among the values that are valid under `given`, those that are not under `schema`.

        It leaves out values that fail only by a format, or by a member that neither schema names.
        """
        if isinstance(schema, bool):
            return not schema
        if depth > _MAX_DEPTH:
            raise Unenforceable("it is too complex")
        known = self.variants(given)
        if self.disjoint(self.variants(schema), known):
            return True
        types = allowed_types(given, self.root)
        ways: list[Schema] = []
        for keyword, value in schema.items():
            is_given = all(any(part.get(keyword) == value for part in variant.parts) for variant in known)
            if applies(keyword, types & declared_types(schema)) and (not is_given or keyword in _RELATIVE):
                ways += self._violations(schema, keyword, given, known, depth + 1)
        ways = [way for way in ways if way is not False]
        return {"anyOf": ways} if len(ways) > 1 else ways[0] if ways else False

    def _violations(
        self, schema: dict[str, Any], keyword: str, given: Schema, known: list[Variant], depth: int
    ) -> Iterator[Schema]:
        value = schema[keyword]
        match keyword:
            case "$ref":
                yield self.negate(follow(self.root, value), given, depth)
            case "allOf":
                yield from (self.negate(part, given, depth) for part in value)
            case "anyOf":
                yield {"allOf": [self.negate(branch, given, depth) for branch in value]}
            case "not":
                yield value
            case "type":
                yield _of_types(allowed_types(given, self.root) - declared_types(schema))
            case "const" | "enum":
                yield from self._other_values(constants(schema) or [], given, known)
            case "required":
                missing = (key for key in value if not all(key in variant.required for variant in known))
                yield from ({"type": "object", "properties": {key: False}} for key in missing)
            case "properties" | "additionalProperties" if "patternProperties" not in schema:
                named = dict.fromkeys(key for variant in known for key in variant.keys)
                others = {key: value for key in named if key not in schema.get("properties", ())}
                for key, member in (value if keyword == "properties" else others).items():
                    bad = self.negate(member, {"anyOf": [variant.member(key) for variant in known]}, depth)
                    yield bad and {"type": "object", "properties": {key: bad}, "required": [key]}
            case "items" if not any("prefixItems" in part for part in (schema, *_parts(known))):
                items = [{"allOf": [part.get("items", True) for part in variant.parts]} for variant in known]
                bad = self.negate(value, {"anyOf": items}, depth)
                if not isinstance(bad, bool):
                    raise Unenforceable("`items` cannot be negated")
                yield bad and {"type": "array", "minItems": 1}
            case "pattern":
                yield {"type": "string", "pattern": patterns.complement(str(value), self._budget)}
            case _ if keyword in _BOUNDS and isinstance(value, int | float) and not isinstance(value, bool):
                kind, opposite, step = _BOUNDS[keyword]
                yield (step >= 0 or value > 0) and {"type": kind, opposite: value + step}
            case _ if keyword != "format":
                raise Unenforceable(f"`{keyword}` cannot be negated")

    def _other_values(self, values: list[Any], given: Schema, known: list[Variant]) -> Iterator[Schema]:
        typed = [(type_of(value), value) for value in values]
        if all(variant.constants is not None for variant in known):
            options = [option for variant in known for option in variant.constants or ()]
            self._budget.spend(len(options) * len(typed) // 64)
            others = [option for option in options if (type_of(option), option) not in typed]
            yield bool(others) and {"enum": others}
            return
        types = allowed_types(given, self.root)
        listed = {kind: [value for of, value in typed if of == kind] for kind, _ in typed if kind in types}
        if numbers := sorted(listed.pop("integer", []) + listed.pop("number", [])):
            types -= {"integer", "number"}
            yield {"type": "number", "exclusiveMaximum": numbers[0]}
            for low, high in zip(numbers, [*numbers[1:], None], strict=True):
                yield {"type": "number", "exclusiveMinimum": low} | (
                    {} if high is None else {"exclusiveMaximum": high}
                )
        yield _of_types(types - listed.keys())
        for kind, excluded in listed.items():
            if kind == "string":
                yield {"type": "string", "pattern": patterns.none_of(excluded, self._budget)}
            elif kind == "boolean":
                yield from ({"const": flag} for flag in (False, True) if flag not in excluded)
            elif kind != "null":
                raise Unenforceable(f"a constant {kind} cannot be negated")


# Their meaning depends on the keywords beside them.
_RELATIVE = ("additionalProperties", "items")


def _parts(known: list[Variant]) -> Iterator[dict[str, Any]]:
    return (part for variant in known for part in variant.parts)


def _of_types(types: frozenset[str]) -> Schema:
    if "number" in types and "integer" not in types:
        raise Unenforceable("no grammar tells integers from other numbers")
    return types == ALL_TYPES or (bool(types) and {"type": sorted(types)})
