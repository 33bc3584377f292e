"""Tells a model of its tools, where its template does not."""

import json
from collections.abc import Sequence
from typing import Any

from moeserve.frontend.chat.conversation import Tool, ToolCall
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
