"""A tool's definition as DeepSeek's renderer writes it for V4 and V4.1."""

from typing import Any

from moeserve.frontend.chat.conversation import Tool
from moeserve.frontend.chat.prompts import deepseek_wording as wording

_KEYWORD_ORDER = (
    *("type", "properties", "additionalProperties", "required", "items", "anyOf", "description", "pattern"),
    *("format", "enum", "const", "default", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def definition(tool: Tool, apply_patch: str) -> dict[str, Any]:
    if tool.freeform and tool.name == "apply_patch":
        return {"name": tool.name, "description": apply_patch, "parameters": wording.APPLY_PATCH_PARAMETERS}
    parameters = tool.parameters or {}
    return {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": _in_order(parameters) if tool.strict else parameters,
    }


def _in_order(schema: Any) -> Any:
    """A strict schema has its keywords in a fixed order, and no titles.

    DeepSeek's renderer also drops the keywords that it cannot enforce, such as `$defs`. We enforce them, so
    the model has to see them.
    """
    if not isinstance(schema, dict):
        return schema
    ordered = {key: schema[key] for key in (*_KEYWORD_ORDER, *schema) if key in schema and key != "title"}
    if isinstance(properties := ordered.get("properties"), dict):
        ordered["properties"] = {name: _in_order(value) for name, value in properties.items()}
        required = ordered.get("required")
        if isinstance(required, list) and sorted(map(str, required)) == sorted(properties):
            ordered["required"] = list(properties)
    if "items" in ordered:
        ordered["items"] = _in_order(ordered["items"])
    if isinstance(ordered.get("anyOf"), list):
        ordered["anyOf"] = [_in_order(option) for option in ordered["anyOf"]]
    return ordered
