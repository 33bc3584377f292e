"""From the text of an argument to JSON."""

import ast
import json
from typing import Any, NoReturn

from moeserve.frontend.chat.parsers.dialects import to_json
from moeserve.frontend.chat.parsers.scanner import Malformed

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_JSON_WORDS = {"true": True, "false": False, "null": None}


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def load(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError) as error:
        raise Malformed from error


def require_unicode(text: str) -> str:
    """An escape such as \\ud800 decodes to a string that cannot be sent."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Malformed from error
    return text


def follow(root: Any, reference: str) -> Any:
    """What a local `$ref` points to, or None."""
    target = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def parameter_types(root: dict[str, Any], key: str) -> set[str]:
    """The JSON types that a tool's schema allows an argument. Empty if it does not say."""
    types: set[str] = set()
    arguments = follow(root, root["$ref"]) if isinstance(root.get("$ref"), str) else root
    properties = arguments.get("properties") if isinstance(arguments, dict) else None
    pending, seen = [properties.get(key) if isinstance(properties, dict) else None], set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        types.update(name for name in _listed(schema.get("type")) if isinstance(name, str))
        values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types.update(_JSON_TYPES[type(value)] for value in values)
        pending += [branch for word in ("anyOf", "oneOf", "allOf") for branch in _listed(schema.get(word))]
        if isinstance(schema.get("$ref"), str):
            pending.append(follow(root, schema["$ref"]))
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def typed_json(text: str, types: set[str]) -> str:
    """The text itself where it is JSON of an allowed type, and otherwise the text as a string."""
    candidate = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        found = _JSON_TYPES[type(load(candidate))]
    except Malformed:
        return to_json(text)
    fits = found in types or (found == "integer" and "number" in types) or "string" not in types
    return candidate if fits else to_json(text)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def python_arguments(text: str) -> str:
    """`(x=1, y="a")` as a JSON object. Nothing is run: only literals are read."""
    try:
        call = _JsonWords().visit(ast.parse(f"f{text}", mode="eval")).body
        if not isinstance(call, ast.Call) or call.args or not all(word.arg for word in call.keywords):
            raise Malformed
        arguments = {word.arg: ast.literal_eval(word.value) for word in call.keywords}
        return require_unicode(json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise Malformed from error
