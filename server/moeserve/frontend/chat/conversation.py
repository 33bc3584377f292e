"""A conversation and the pieces of a reply, in the form that every protocol is translated to."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

# The first four instruct the model. "developer" is OpenAI's, "reminder" is a system message among Anthropic's
# `messages`, and "latest_reminder" is DeepSeek's, for the date and place. DeepSeek writes each its own way.
Role = Literal["system", "developer", "reminder", "latest_reminder", "user", "assistant", "tool"]
Task = Literal["action", "query", "authority", "domain", "title", "read_url"]


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool | None = None  # a grammar holds the arguments to the schema
    deferred: bool = False  # callable, but described only by the message that loads it
    freeform: bool = False  # OpenAI's custom tool, whose one parameter, `input`, is all that it takes
    input_grammar: str | None = None  # in Lark; it holds a freeform tool's `input`


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # a JSON object, though a client's history may hold anything


class ImageSource(Struct, frozen=True):
    part: int  # which of the message's parts it is; the text there is for models that cannot see
    data: str | bytes | None  # a URL, or the file
    type: str = "image"  # the protocol's names for it and for the conversation
    field: str = "messages"
    required: bool = True  # a model that cannot see refuses the request
    may_shrink: bool = True
    low_detail: bool = False


class Message(Struct, frozen=True):
    role: Role
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a tool message answers
    name: str | None = None
    parts: tuple[str, ...] = ()  # the content, if it came in several parts; DeepSeek joins them its own way
    tools: tuple[Tool, ...] = ()  # the deferred tools that it loads
    failed: bool = False  # a tool's result is an error
    task: Task | None = None  # one of DeepSeek's quick instructions
    images: tuple[ImageSource, ...] = ()


class NamedTool(Struct, frozen=True):
    name: str


ToolChoice = Literal["auto", "none", "required"] | NamedTool


ConstraintKind = Literal["json_object", "json_schema", "regex", "choice", "grammar", "structural_tag"]


class Constraint(Struct, frozen=True):
    """What a reply must match. Schemas and structural tags may be objects or JSON text."""

    kind: ConstraintKind
    value: Any = None
    param: str = "response_format"  # the request field that an error names
    whitespace: str | None = None  # a pattern for the gaps in JSON; if empty, there are none


class Chat(Struct, frozen=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | int | None = None  # "none" turns thinking off, anything else turns it on
    template_kwargs: dict[str, Any] = {}
    processor_kwargs: dict[str, Any] = {}  # for resizing its images
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    allowed_tools: frozenset[str] | None = None  # the prompt shows every tool, but only these may be called
    constraint: Constraint | None = None  # the request's, for the models whose prompt shows it

    def size(self) -> int:
        """About the length of its prompt, in bytes."""
        return len(msgspec.json.encode(self))


class ReasoningDelta(Struct, frozen=True, gc=False):
    text: str


class TextDelta(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int
    id: str
    name: str


class ArgumentsDelta(Struct, frozen=True, gc=False):
    index: int
    text: str


Delta = ReasoningDelta | TextDelta | CallStart | ArgumentsDelta


class Reply(Struct, frozen=True):
    reasoning: str
    text: str
    tool_calls: list[ToolCall]


def join_deltas(deltas: list[Delta]) -> Reply:
    """The unstreamed reply: it is made of the streamed pieces, so the two always agree."""
    starts = [delta for delta in deltas if isinstance(delta, CallStart)]
    arguments: list[list[str]] = [[] for _ in starts]
    for delta in deltas:
        if isinstance(delta, ArgumentsDelta):
            arguments[delta.index].append(delta.text)
    return Reply(
        reasoning="".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta)),
        text="".join(delta.text for delta in deltas if isinstance(delta, TextDelta)),
        tool_calls=[ToolCall(start.id, start.name, "".join(arguments[start.index])) for start in starts],
    )
