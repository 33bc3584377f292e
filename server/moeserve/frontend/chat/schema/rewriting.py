"""Rewrites a schema in the keywords that llguidance has. What the result allows, the original allows too."""

import math
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from moeserve.frontend.chat.schema import patterns
from moeserve.frontend.chat.schema.errors import Budget, Unenforceable
from moeserve.frontend.chat.schema.inspection import Schema, declared_types, follow, type_of
from moeserve.frontend.chat.schema.logic import SchemaLogic, applies
from moeserve.frontend.chat.schema.normalization import normalize

_REWRITTEN = (
    *("pattern", "format", "not", "oneOf", "propertyNames", "uniqueItems", "contains"),
    *("unevaluatedProperties", "unevaluatedItems"),
)
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf"}
_INWARDS = {"exclusiveMinimum": 1, "exclusiveMaximum": -1}
_MAX_UNIQUE_ARRAYS = 400


def rewrite(schema: dict[str, Any], lenient: bool, budget: Budget) -> dict[str, Any]:
    """Raises Unenforceable for a keyword with no equivalent. If lenient, it drops that keyword instead."""
    root, definitions = normalize(schema, lenient)
    rewriter = _Rewriter(SchemaLogic(definitions, budget), lenient, budget)
    result = rewriter.visit(root, True)
    rewritten = {name: rewriter.visit(definition, True) for name, definition in definitions.items()}
    return (result if isinstance(result, dict) else {"allOf": [result]}) | {"$defs": rewritten}


def standalone(part: Schema, root: dict[str, Any]) -> dict[str, Any]:
    """A part of a rewritten schema as a document of its own, with the definitions that it needs."""
    definitions: dict[str, Schema] = {}
    pending: list[Any] = [part]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            target = follow(root, reference := node.get("$ref"))
            if target is not None and (name := str(reference).rpartition("/")[2]) not in definitions:
                definitions[name] = target
                pending.append(target)
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return {"allOf": [part], "$defs": definitions}


def _off_the_integer(bound: Any, inwards: int) -> Any:
    """llguidance allows 0 in (0, 0.5), and likewise wherever both bounds have the same integer part."""
    is_affected = type(bound) in (int, float) and 0 <= bound * inwards < 10**15 and bound == int(bound)
    return (
        max(bound * inwards + 1e-12, math.nextafter(bound * inwards, math.inf)) * inwards
        if is_affected
        else bound
    )


class _Rewriter:
    def __init__(self, logic: SchemaLogic, lenient: bool, budget: Budget) -> None:
        self._logic = logic
        self._lenient = lenient
        self._budget = budget

    def visit(self, node: Schema, given: Schema) -> Schema:
        """`given` is what the schemas around it already say of the same value."""
        if isinstance(node, bool):
            return node
        types = declared_types(node)
        node = {keyword: value for keyword, value in node.items() if applies(keyword, types)}
        siblings = {
            keyword: value
            for keyword, value in node.items()
            if keyword not in ("allOf", "anyOf", "oneOf", "not")
        }
        given = {"allOf": [given, siblings]}
        result: dict[str, Any] = {}
        added: list[Schema] = []
        for keyword, value in node.items():
            if keyword in ("items", "additionalProperties"):
                result[keyword] = self.visit(value, True)
            elif keyword == "allOf":
                # Only earlier parts are given, or two could each be loosened on the strength of the other.
                earlier = ({"allOf": [given, *value[: min(index, 8)]]} for index in range(len(value)))
                result[keyword] = list(map(self.visit, value, earlier))
            elif keyword in ("anyOf", "prefixItems"):
                result[keyword] = [self.visit(item, keyword == "prefixItems" or given) for item in value]
            elif keyword == "properties":
                result[keyword] = {key: self.visit(item, True) for key, item in value.items()}
            elif keyword == "patternProperties":
                result[keyword] = {self._key_pattern(key): self.visit(value[key], True) for key in value}
            elif keyword in _INWARDS and "number" in types:
                result[keyword] = _off_the_integer(value, _INWARDS[keyword])
            elif keyword in _REWRITTEN:
                try:
                    added += list(self._equivalent(node, keyword, given))
                except (Unenforceable, RecursionError) as error:
                    if not self._lenient:
                        cause = error if isinstance(error, Unenforceable) else "it is too complex"
                        name = f"the pattern {str(value)[:100]}" if keyword == "pattern" else f"`{keyword}`"
                        raise Unenforceable(f"{name}: {cause}") from None
            elif keyword not in ("minContains", "maxContains"):
                result[keyword] = value
        if added:
            result["allOf"] = [*result.get("allOf", ()), *added]
        return result

    def _equivalent(self, node: dict[str, Any], keyword: str, given: Schema) -> Iterator[Schema]:
        value = node[keyword]
        match keyword:
            case "pattern" if isinstance(value, str):
                yield from ({"pattern": part} for part in patterns.enforceable_patterns(value, self._budget))
            case "format" if str(value) in patterns.FORMAT_PATTERNS:
                yield {"pattern": patterns.format_pattern(value)}
            case "format":  # any other is an annotation, says the specification
                yield from (
                    [{"format": patterns.NATIVE_FORMATS[value]}]
                    if str(value) in patterns.NATIVE_FORMATS
                    else []
                )
            case "not":
                yield self.visit(self._logic.negate(value, given), given)
            case "oneOf":
                yield {"anyOf": [self.visit(branch, given) for branch in self._exclusive(value, given)]}
            case "propertyNames":
                yield self._key_constraint(value)
            case "uniqueItems":
                yield not value or self._unique_items(node)
            case "contains" if node.get("minContains") == 0 and "maxContains" not in node:
                pass
            case "unevaluatedProperties" | "unevaluatedItems" if value is True:
                pass
            case "unevaluatedProperties" | "unevaluatedItems":
                yield self._unevaluated(node, keyword)
            case _:
                raise Unenforceable("no grammar can express it")

    def _exclusive(self, branches: list[Schema], given: Schema) -> list[Schema]:
        """Each branch, less what it shares with the others."""
        if self._lenient:
            return branches
        logic = self._logic
        alone: list[Schema] = [{"allOf": [given, branch]} for branch in branches]
        known = [logic.variants(schema) for schema in alone]
        exclusive: list[Schema] = []
        for index, branch in enumerate(branches):
            overlaps = (
                i for i in range(len(branches)) if i != index and not logic.disjoint(known[index], known[i])
            )
            others = [logic.negate(branches[i], alone[index]) for i in overlaps]
            exclusive.append({"allOf": [branch, *others]} if others else branch)
        return exclusive

    def _key_pattern(self, pattern: str) -> str:
        try:
            return patterns.single_pattern(pattern, self._budget)
        except (Unenforceable, RecursionError) as error:
            raise Unenforceable(f"the key pattern {pattern[:100]}: {error}") from None

    def _key_constraint(self, names: Schema) -> Schema:
        keys: dict[str, Schema] = {}
        alternatives = []
        for variant in self._logic.variants(names):
            if "string" not in variant.types:
                continue
            rules = [
                (keyword, value)
                for part in variant.parts
                for keyword, value in part.items()
                if keyword not in ("type", "$ref", "allOf", "anyOf")
                and applies(keyword, frozenset({"string"}))
            ]
            match rules:
                case [] if variant.parts or names is True:
                    return True
                case [("enum" | "const", _)]:
                    keys |= {key: True for key in variant.constants or () if isinstance(key, str)}
                case [("pattern", str(pattern))]:
                    alternatives.append(self._key_pattern(pattern))
                case [_, *_] if {keyword for keyword, _ in rules} <= {"minLength", "maxLength"} and len(
                    dict(rules)
                ) == len(rules):
                    lengths = dict(rules)
                    alternatives.append(
                        rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
                    )
                case _:
                    raise Unenforceable("only a pattern, a list of names or a length can constrain keys")
        by_pattern = {"|".join(f"(?:{pattern})" for pattern in alternatives): True} if alternatives else {}
        return {"properties": keys, "patternProperties": by_pattern, "additionalProperties": False}

    def _unique_items(self, node: dict[str, Any]) -> Schema:
        """Short lists of constants can all be spelt out."""
        most = node.get("maxItems")
        if most in (0, 1):
            return True
        known = self._logic.variants(node.get("items", True))
        if "prefixItems" in node or any(variant.constants is None for variant in known):
            raise Unenforceable("a grammar cannot compare items, unless they come from a short enum")
        options = [*{repr((type_of(v), v)): v for variant in known for v in variant.constants or ()}.values()]
        arrays: list[list[Any]] = []
        for length in range(min(len(options), most if isinstance(most, int) else len(options)) + 1):
            for array in permutations(options, length):
                arrays.append(list(array))
                if len(arrays) > _MAX_UNIQUE_ARRAYS:
                    raise Unenforceable("a grammar cannot compare items, unless they come from a short enum")
        self._budget.spend(len(arrays))
        return {"anyOf": [{"enum": arrays}, {"type": ["null", "boolean", "number", "string", "object"]}]}

    def _unevaluated(self, node: dict[str, Any], keyword: str) -> Schema:
        rest = self.visit(node[keyword], True)
        if keyword == "unevaluatedItems":
            if node.keys() & {*_IN_PLACE, "contains"}:
                raise Unenforceable("it cannot stand beside a union or a reference")
            return "items" in node or {
                "prefixItems": [True] * len(node.get("prefixItems", ())),
                "items": rest,
            }
        known = self._logic.variants(node)
        if len(known) != 1 or not known[0].parts:
            raise Unenforceable("it cannot stand beside a union")
        parts = known[0].parts
        return any("additionalProperties" in part for part in parts) or {
            "properties": {key: True for part in parts for key in part.get("properties", ())},
            "patternProperties": {
                self._key_pattern(key): True for part in parts for key in part.get("patternProperties", ())
            },
            "additionalProperties": rest,
        }
