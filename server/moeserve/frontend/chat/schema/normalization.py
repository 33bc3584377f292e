"""Puts a schema of any draft into one form: 2020-12's assertions alone, with every reference to `$defs`."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import urldefrag, urljoin

from moeserve.frontend.chat.schema.errors import Unenforceable
from moeserve.frontend.chat.schema.inspection import Schema, follow

_ONE = {"items", "additionalProperties", "propertyNames", "contains", "not"}
_ONE |= {"unevaluatedProperties", "unevaluatedItems"}
_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAP = {"properties", "patternProperties"}
_PLAIN = {
    *("type", "const", "enum", "required", "pattern", "format", "multipleOf", "uniqueItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("minItems", "maxItems", "minContains", "maxContains", "minProperties", "maxProperties"),
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_DATA = {"const", "enum", "default", "examples"}
_BASE = "http://schema.invalid/"  # only so that relative ids join; nothing is ever fetched


def normalize(schema: dict[str, Any], lenient: bool) -> tuple[Schema, dict[str, Schema]]:
    """The schema and its definitions. If lenient, what is ill-formed allows anything."""
    normalizer = _Normalizer(schema, lenient)
    root, definitions = normalizer.visit(schema), dict[str, Schema]()
    for target in normalizer.targets:  # the list grows as they are visited
        definitions[str(len(definitions))] = normalizer.visit(target)
    return root, definitions


class _Normalizer:
    def __init__(self, root: dict[str, Any], lenient: bool) -> None:
        self.targets: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._lenient = lenient
        is_draft_4 = "draft-04" in str(root.get("$schema"))
        self._id_keyword = "id" if is_draft_4 else "$id"
        self._unknown = {"propertyNames", "contains", "if"} if is_draft_4 else set()
        self._resources: dict[str, Any] = {_BASE: root}
        self._bases: dict[int, str] = {}
        self._index(root, _BASE)

    def visit(self, node: Any) -> Schema:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            return self._ill_formed(f"a schema must be an object, not {str(node)[:40]}")
        base = self._bases.get(id(node), _BASE)
        node = {keyword: value for keyword, value in node.items() if keyword not in self._unknown}
        if isinstance(items := node.get("items"), list):
            node = {**node, "prefixItems": items, "items": node.get("additionalItems", True)}
        for bound, flag in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:  # draft 4's form
                node[flag] = node.pop(bound)
        result: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword in _ONE:
                result[keyword] = self.visit(value)
            elif keyword in _LIST and isinstance(value, list):
                result[keyword] = [self.visit(item) for item in value]
            elif keyword in _MAP and isinstance(value, dict):
                result[keyword] = {key: self.visit(item) for key, item in value.items()}
            elif keyword in _LIST | _MAP or (keyword == "required" and not _is_names(value)):
                self._ill_formed(f"`{keyword}` has the wrong type")
            elif keyword in _PLAIN:
                result[keyword] = value
            elif keyword == "$ref":
                result |= self._reference(value, base)
            elif keyword in ("$dynamicRef", "$recursiveRef"):
                self._ill_formed(f"`{keyword}` is not supported")
        if conditions := list(self._conditions(node)):
            result["allOf"] = [*result.get("allOf", ()), *conditions]
        return result or True

    def _conditions(self, node: dict[str, Any]) -> Iterator[Schema]:
        """`if` and the dependency keywords, as unions."""
        if "if" in node and ("then" in node or "else" in node):
            test, then, otherwise = (
                self.visit(node.get(keyword, True)) for keyword in ("if", "then", "else")
            )
            yield {"anyOf": [{"allOf": [test, then]}, {"allOf": [{"not": test}, otherwise]}]}
        for dependencies in (
            node[keyword] for keyword in _DEPENDENCIES if isinstance(node.get(keyword), dict)
        ):
            for key, needs in dependencies.items():
                present = {"required": needs} if _is_names(needs) else self.visit(needs)
                yield {"anyOf": [{"properties": {key: False}}, {"required": [key], "allOf": [present]}]}

    def _index(self, node: Any, base: str) -> None:
        if isinstance(node, dict):
            if isinstance(name := node.get(self._id_keyword), str):
                address = _joined(base, name).removesuffix("#")
                self._resources.setdefault(address, node)
                base = urldefrag(address).url
            if isinstance(anchor := node.get("$anchor"), str):
                self._resources.setdefault(f"{base}#{anchor}", node)
            self._bases[id(node)] = base
            node = [value for key, value in node.items() if key not in _DATA]
        for child in node if isinstance(node, list) else ():
            self._index(child, base)

    def _reference(self, reference: Any, base: str) -> dict[str, str]:
        address = _joined(base, str(reference))
        document, _, fragment = address.partition("#")
        target = self._resources.get(address)
        if target is None and fragment[:1] in ("", "/"):
            target = follow(self._resources.get(document), f"#{fragment}")
        if target is None:
            self._ill_formed(f"the $ref {reference} points to nothing in this schema")
            return {}
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self.targets)
            self.targets.append(target)
        return {"$ref": f"#/$defs/{self._numbers[id(target)]}"}

    def _ill_formed(self, problem: str) -> bool:
        if not self._lenient:
            raise Unenforceable(problem)
        return True


def _joined(base: str, reference: str) -> str:
    try:
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError:
        return reference


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
