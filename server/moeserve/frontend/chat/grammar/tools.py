"""Grammars that hold a reply to well-formed tool calls, in the model's own dialect."""

import json
from typing import Any

from moeserve.frontend.chat.conversation import Chat, NamedTool, Tool
from moeserve.frontend.chat.grammar.lark import Lark
from moeserve.frontend.chat.parsers.calls import KEY
from moeserve.frontend.chat.parsers.dialects import (
    Block,
    CallEnvelope,
    Dialect,
    Marked,
    Parameters,
    Pythonic,
    to_json,
)
from moeserve.frontend.chat.parsers.values import follow
from moeserve.frontend.errors import InvalidRequest

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_DEFINITIONS = {"$defs", "definitions"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"} | _NOTES | _DEFINITIONS


def callable_tools(chat: Chat) -> list[Tool]:
    choice = chat.tool_choice
    return [tool for tool in chat.tools if not isinstance(choice, NamedTool) or tool.name == choice.name]


class CallGrammar:
    def __init__(self, lark: Lark, dialect: Dialect, chat: Chat) -> None:
        self._lark = lark
        self._dialect = dialect
        self._tools = callable_tools(chat)
        self._parallel = chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)

    def calls(self) -> str:
        """One call or more, and nothing else."""
        block = self._dialect.blocks[0]
        return self._from_opener(block, self._lark.literal(block.opener))

    def text_or_calls(self) -> str:
        """Text, calls, or text and then calls. The parser finds no call that is not held to its schema."""
        lark, blocks = self._lark, self._dialect.blocks
        if unmarked := [block for block in blocks if not block.opener]:
            starts = "".join(f"\\{block.first_character}" for block in unmarked)
            return lark.any_of([self.calls(), lark.terminal(f"/\\s*([^\\s{starts}](?s:.*))?/")])
        marked = (self._from_opener(block, lark.text_through(block.opener)) for block in blocks)
        return lark.any_of([lark.any_text(), *marked])

    def _from_opener(self, block: Block, opener: str) -> str:
        lark = self._lark
        call = lark.any_of(self._call(block.call, tool) for tool in self._tools)
        between = block.closer + "\n" + block.opener + block.lead if block.one_call else block.separator
        more = f"({lark.literal(between)} {call})*" if self._parallel else ""
        return lark.rule(f"{opener} {lark.literal(block.lead)} {call} {more} {lark.literal(block.closer)}")

    def _call(self, form: CallEnvelope | Marked | Pythonic, tool: Tool) -> str:
        lark, schema = self._lark, _arguments_schema(tool)
        if isinstance(form, CallEnvelope):
            head = f'{{"name": {to_json(tool.name)}, "{form.arguments_key}": '
            return f'{lark.literal(head)} {lark.json(schema, not tool.strict)} "}}"'
        assert isinstance(form, Marked)
        name = lark.literal(form.start + tool.name) + (' ":" /[0-9]{1,6}/' if form.numbered else "")
        if form.parameters is None:
            arguments = lark.json(schema, not tool.strict)
            return f"{name} {lark.literal(form.name_end)} {arguments} {lark.literal(form.end)}"
        parameters = " ".join(self._parameters(form.parameters, tool, schema))
        return f"{name} {lark.literal(form.name_end)} {parameters} {lark.literal(form.end.lstrip())}"

    def _parameters(self, form: Parameters, tool: Tool, root: dict[str, Any]) -> list[str]:
        """The properties in the schema's order, a line each."""
        properties, required = _properties(tool, root)
        lines = []
        for key, schema in properties.items():
            if not isinstance(key, str) or not KEY.fullmatch(key):
                raise InvalidRequest(f"this model cannot write {tool.name}'s parameter {key!r}", "tools")
            if schema is not False or key in required:
                value = self._value(form, schema, root, lenient=not tool.strict)
                line = f'{self._lark.literal(form.start + key)} {value} "\\n"'
                lines.append(f"({line})" if key in required else f"({line})?")
        return lines

    def _value(self, form: Parameters, schema: Any, root: dict[str, Any], lenient: bool) -> str:
        lark = self._lark
        text_start, end = form.text_key_end + form.padding, form.padding + form.end
        json_start = form.json_key_end + form.padding
        if _needs_json(schema, root, lenient):
            value = lark.json(_standalone(schema, root), lenient)
            return f"{lark.literal(json_start)} {value} {lark.literal(end)}"
        if options := _string_options(schema, root):
            return lark.any_of(lark.literal(text_start + option + end) for option in options)
        text = f"{lark.literal(text_start)} {lark.text_through(form.end)}"
        if _is_optional_string(schema) and json_start != text_start:
            return lark.any_of([text, lark.literal(f"{json_start}null{end}")])
        return text


def json_parameters(dialect: Dialect, chat: Chat) -> frozenset[tuple[str, str]]:
    """The (tool, parameter) pairs that the grammar writes as JSON between tags, even if they are strings."""
    form = dialect.blocks[0].call
    if not isinstance(form, Marked) or form.parameters is None:
        return frozenset()
    roots = [(tool, _arguments_schema(tool)) for tool in callable_tools(chat)]
    return frozenset(
        (tool.name, key)
        for tool, root in roots
        for key, schema in _properties(tool, root)[0].items()
        if _needs_json(schema, root, lenient=not tool.strict)
    )


def _needs_json(schema: Any, root: dict[str, Any], lenient: bool) -> bool:
    """Bare text cannot be held to a pattern, a format or a length."""
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    if is_string and (lenient or schema.keys() - _NOTES == {"type"}):
        return False
    return not (_is_optional_string(schema) or _string_options(schema, root))


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    schema = tool.parameters or {"properties": {}, "additionalProperties": False}
    if schema.get("type", "object") != "object":
        raise InvalidRequest(f"the parameters of {tool.name} must have the type object", "tools")
    return schema if "$ref" in schema else {"type": "object", **schema}


def _resolved(schema: Any, root: dict[str, Any]) -> Any:
    """What a schema refers to, if it does nothing else."""
    is_reference = isinstance(schema, dict) and schema.keys() - _NOTES - _DEFINITIONS == {"$ref"}
    return follow(root, str(schema["$ref"])) if is_reference else schema


def _properties(tool: Tool, root: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    schema = _resolved(root, root)
    properties = schema.get("properties", {}) if isinstance(schema, dict) else None
    required = schema.get("required", []) if isinstance(schema, dict) else None
    if not (isinstance(properties, dict) and isinstance(required, list) and _all_strings(required)):
        raise InvalidRequest(f"the parameters of {tool.name} are not the schema of an object", "tools")
    if tool.strict and (others := sorted(schema.keys() - _PLAIN_OBJECT)):
        raise InvalidRequest(f"this model's calls cannot be held to {tool.name}'s {others[0]}", "tools")
    return properties | {key: True for key in required if key not in properties}, required


def _all_strings(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _is_optional_string(schema: Any) -> bool:
    keywords = (
        {key: value for key, value in schema.items() if key not in _NOTES} if isinstance(schema, dict) else {}
    )
    return keywords in ({"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]})


def _string_options(schema: Any, root: dict[str, Any]) -> list[str]:
    schema = _resolved(schema, root)
    if not isinstance(schema, dict) or schema.keys() - _NOTES - {"type"} not in ({"enum"}, {"const"}):
        return []
    options = schema["enum"] if "enum" in schema else [schema["const"]]
    is_plain = (
        schema.get("type", "string") == "string" and isinstance(options, list) and _all_strings(options)
    )
    return options if is_plain else []


def _standalone(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A property's schema as a document of its own, with the root in it for references to point to."""
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    return {"allOf": [_repointed(schema)], "$defs": {"root": _repointed(inner)}}


def _repointed(value: Any) -> Any:
    if isinstance(value, list):
        return [_repointed(item) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _repointed(item) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = "#/$defs/root" + reference[1:]
    return copy
