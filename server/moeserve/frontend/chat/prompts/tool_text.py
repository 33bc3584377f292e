"""How tools are named and described to a model, where its template has no way."""

import json
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Message, Tool, ToolCall
from moeserve.frontend.chat.parsers.dialects import Dialect, Marked, to_json, write_calls

# The wording is DeepSeek's, from V3.1's model card: the model was trained on it.
_TOOLS = """\
## Tools
You have access to the following tools:

{tools}

IMPORTANT: ALWAYS adhere to this exact format for tool use:
{example}

Where:
- `tool_call_name` must be an exact match to one of the available tools
- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema
- For multiple tool calls, {chaining}"""


def function_of(tool: Tool) -> dict[str, Any]:
    """The tool as OpenAI's API writes it."""
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {key: value for key, value in {**fields, "strict": tool.strict}.items() if value is not None}


def joined_name(namespace: str, name: str) -> str:
    return namespace + name if namespace.endswith("_") else f"{namespace}__{name}"


def with_prefix(tool: Tool, name: str, description: str) -> Tool:
    """The tool under its namespace's name and description."""
    own = tool.description
    return replace(tool, name=name, description=f"{description}\n{own or ''}" if description else own)


def with_loaded_tools(message: Message) -> Message:
    """A tool is described where it is loaded, so that the cached prefix before it still holds."""
    if not message.tools:
        return message
    lines = ["These tools can now be called too:", *(to_json(function_of(tool)) for tool in message.tools)]
    return replace(message, content=f"{message.content}\n\n".lstrip() + "\n".join(lines))


def describe_tools(dialect: Dialect, tools: Sequence[Tool]) -> str:
    block = dialect.blocks[0]
    tagged = isinstance(block.call, Marked) and block.call.parameters is not None
    arguments = to_json({"parameter_name": "value"}) if tagged else "tool_call_arguments"
    example = write_calls(dialect, [ToolCall("", "tool_call_name", arguments)])
    if block.one_call:
        chaining = "repeat the whole block"
    else:
        example = example.removesuffix(block.closer) + "{additional_tool_calls}" + block.closer
        chaining = "chain them directly without separators or spaces"
        if block.separator:
            chaining = f"chain them with {to_json(block.separator)} between them"
    sections = (
        f"### {tool.name}\nDescription: {tool.description or ''}\n\n"
        f"Parameters: {json.dumps(tool.parameters or {})}"
        for tool in tools
    )
    return _TOOLS.format(tools="\n\n".join(sections), example=example, chaining=chaining)
