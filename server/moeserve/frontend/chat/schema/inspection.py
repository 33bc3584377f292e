"""What a schema says of a value's type and of an object's members. Ill-formed parts say nothing."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any] | bool

# "number" stands for the numbers that are not integers, so that the types are disjoint.
ALL_TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_DEPTH = 32
_MAX_VARIANTS = 64
_MAX_VISITS = 4096


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _TYPE_NAMES[type(value)]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def follow(root: Any, reference: Any) -> Any:
    """What a reference of the form `#/a/b` points to, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list) and step.isdecimal() and len(step) < 9 and int(step) < len(root):
            root = root[int(step)]
        else:
            root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def constants(schema: dict[str, Any]) -> list[Any] | None:
    """The values that `const` or `enum` lists."""
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def declared_types(schema: dict[str, Any]) -> frozenset[str]:
    names = ALL_TYPES.intersection(name for name in listed(schema.get("type")) if isinstance(name, str))
    return (names | {"integer"} if "number" in names else names) or ALL_TYPES


def allowed_types(schema: Any, root: Any) -> frozenset[str]:
    """Every valid value has one of these."""
    known: dict[int, frozenset[str]] = {}

    def visit(node: Any, depth: int) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return frozenset() if node is False else ALL_TYPES
        if id(node) not in known:
            known[id(node)] = ALL_TYPES  # for a reference back to it
            types = declared_types(node)
            if (values := constants(node)) is not None:
                types &= set(map(type_of, values))
            for part in [*listed(node.get("allOf")), follow(root, node.get("$ref"))]:
                types &= visit(part, depth + 1)
            for branches in filter(None, (listed(node.get("anyOf")), listed(node.get("oneOf")))):
                types &= frozenset().union(*(visit(branch, depth + 1) for branch in branches))
            known[id(node)] = types
        return known[id(node)]

    return visit(schema, 0)


@dataclass(frozen=True)
class Variant:
    """One way through a schema's unions. All of its parts apply, but for their own unions and references."""

    parts: tuple[dict[str, Any], ...]

    @cached_property
    def required(self) -> dict[str, None]:
        names = (name for part in self.parts for name in listed(part.get("required")))
        return dict.fromkeys(name for name in names if isinstance(name, str))

    @cached_property
    def keys(self) -> dict[str, None]:
        """The members that it names, in order."""
        return (
            dict.fromkeys(key for part in self.parts for key in _mapping(part, "properties")) | self.required
        )

    @property
    def types(self) -> frozenset[str]:
        return ALL_TYPES.intersection(*map(declared_types, self.parts))

    @property
    def constants(self) -> list[Any] | None:
        return min(
            (found for found in map(constants, self.parts) if found is not None), key=len, default=None
        )

    def member(self, key: str | None) -> Schema:
        """A member's schema; None stands for one that is not named. Any key pattern is taken to match."""
        schemas = []
        for part in self.parts:
            schema = part.get("additionalProperties", True)
            if key in _mapping(part, "properties"):
                schema = part["properties"][key]
            elif patterns := _mapping(part, "patternProperties"):
                schema = {"anyOf": [*patterns.values(), schema]}
            if schema is False:
                return False
            if isinstance(schema, dict) and schema:
                schemas.append(schema)
        return {"allOf": schemas} if len(schemas) > 1 else schemas[0] if schemas else True


def variants(schema: Any, root: Any) -> list[Variant] | None:
    """A valid value is valid under at least one of these. None if there are too many."""
    visits = 0

    def expand(node: Any, depth: int) -> list[tuple[dict[str, Any], ...]]:
        nonlocal visits
        if not isinstance(node, dict):
            return [] if node is False else [()]
        if (visits := visits + 1) > _MAX_VISITS or depth > _MAX_DEPTH:
            raise OverflowError
        found: list[tuple[dict[str, Any], ...]] = [(node,)]
        unions = [[part] for part in (follow(root, node.get("$ref")), *listed(node.get("allOf")))]
        for union in filter(None, [*unions, listed(node.get("anyOf")), listed(node.get("oneOf"))]):
            branches = [parts for branch in union for parts in expand(branch, depth + 1)]
            if len(found) * len(branches) > _MAX_VARIANTS:
                raise OverflowError
            found = [parts + more for parts in found for more in branches]
        return found

    try:
        return [variant for variant in map(Variant, expand(schema, 0)) if variant.types]
    except OverflowError:
        return None


def _mapping(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(keyword), dict) else {}
