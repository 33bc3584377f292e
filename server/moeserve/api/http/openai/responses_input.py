"""The items of a Responses request's `input`, and the messages that they make."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.call import encode_json
from moeserve.api.http.content import (
    ContentPart,
    Transcript,
    join_parts,
    read_parts,
    unpack_thought,
    unsupported_type,
)
from moeserve.api.http.fields import Checked, Unsupported
from moeserve.api.http.openai.custom_tools import custom_arguments
from moeserve.api.http.openai.responses_tools import SEARCH, ResponseTool, ResponseTools, ToolUpdate
from moeserve.frontend.chat.conversation import Constraint, Message, ToolCall
from moeserve.frontend.errors import InvalidRequest

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


class Reasoning(Checked, omit_defaults=True):
    effort: str | int | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    experimental: Unsupported = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema" and self.schema is None:
            raise InvalidRequest("text.format.schema is missing.", "text")
        return None if self.type == "text" else Constraint(self.type, self.schema, "text")


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None


class InputItem(Struct, omit_defaults=True):
    """Its type says which of the other fields it has."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "latest_reminder", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: str | list[ContentPart] | dict[str, Any] | None = None
    tools: list[ResponseTool] | ToolUpdate | None = None
    current_time: str | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None

    @property
    def kind(self) -> str:
        bare_id = self.id is not None and self.role is None and self.content is None
        return self.type or ("item_reference" if bare_id else "message")

    @property
    def is_the_models(self) -> bool:
        return self.kind in ("reasoning", *_CALLS) or (self.kind == "message" and self.role == "assistant")


def messages_of(items: list[InputItem], tools: ResponseTools) -> list[Message]:
    transcript = Transcript("input")
    for is_the_models, run in groupby(items, lambda item: item.is_the_models):
        if is_the_models:
            _add_reply(list(run), transcript, tools)
        else:
            for item in run:
                _add_item(item, transcript, tools)
    return transcript.finish()


def _add_reply(items: list[InputItem], transcript: Transcript, tools: ResponseTools) -> None:
    """One turn's reasoning, text and calls come as separate items, but templates want them in one message."""
    thoughts = [_thought(item) for item in items if item.kind == "reasoning"]
    transcript.add(
        "assistant",
        [part for item in items if item.kind == "message" for part in read_parts(item.content, "input")],
        reasoning="\n".join(filter(None, thoughts)) or None,
        tool_calls=tuple(_call(item, tools) for item in items if item.kind in _CALLS),
    )


def _thought(item: InputItem) -> str:
    whole = join_parts(read_parts(item.content, "input")) or unpack_thought(item.encrypted_content)
    return whole or join_parts(read_parts(item.summary, "input"))


def _call(item: InputItem, tools: ResponseTools) -> ToolCall:
    name = SEARCH if item.kind == "tool_search_call" else tools.called_name(item.name or "", item.namespace)
    arguments = custom_arguments(item.input or "") if item.kind == "custom_tool_call" else item.arguments
    text = arguments if isinstance(arguments, str) else encode_json(arguments).decode()
    return ToolCall(item.call_id or "", name, text)


def _add_item(item: InputItem, transcript: Transcript, tools: ResponseTools) -> None:
    match item.kind:
        case "message" | "agent_message":  # the second is Codex's, from another agent
            transcript.add(item.role or "user", read_parts(item.content, "input"))
        case "function_call_output" | "custom_tool_call_output":
            output = encode_json(item.output).decode() if isinstance(item.output, dict) else item.output
            transcript.add("tool", read_parts(output, "input"), tool_call_id=item.call_id)
        case "tool_search_output":
            names, loaded = tools.define(_listed_tools(item))
            transcript.add(
                "tool", [*names] or ["No tools were found."], tool_call_id=item.call_id, tools=loaded
            )
        case "additional_tools":
            if loaded := tools.define(_listed_tools(item))[1]:
                transcript.add("developer", [], tools=loaded)
        case "current_time_reminder":
            transcript.add("latest_reminder", [f"The time is now {item.current_time}."])
        case "configuration_update":  # the request reads its `reasoning` and `text`
            if isinstance(item.tools, ToolUpdate) and (loaded := tools.update(item.tools)):
                transcript.add("developer", [], tools=loaded)
        case kind:
            raise unsupported_type("input", "an item", kind)


def _listed_tools(item: InputItem) -> list[ResponseTool]:
    if not isinstance(item.tools, list):
        raise InvalidRequest(f"input has a `{item.kind}` item without a list of tools.", "input")
    return item.tools
