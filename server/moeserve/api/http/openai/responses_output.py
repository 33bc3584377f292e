"""What the Responses routes send."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from moeserve.api.http.openai.replies import CachedTokens, ReasoningTokens, TokenLogprob
from moeserve.api.http.openai.responses_tools import ResponseTool, ResponseToolChoice

Status = Literal["in_progress", "completed", "incomplete", "failed"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[TokenLogprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class _Item(Struct):
    id: str
    status: Status


class MessageItem(_Item, tag="message"):
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(_Item, tag="reasoning"):
    content: list[ReasoningText]
    summary: list[Any] = []
    encrypted_content: str | UnsetType = UNSET


class FunctionCallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


class CustomToolCallItem(_Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | UnsetType = UNSET


class ToolSearchCallItem(_Item, tag="tool_search_call"):
    call_id: str
    arguments: dict[str, Any]
    execution: Literal["client"] = "client"


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomToolCallItem | ToolSearchCallItem


class InputTokens(CachedTokens):
    cache_write_tokens: int = 0  # tokens billed for being cached


class ResponseUsage(Struct):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputTokens
    output_tokens_details: ReasoningTokens


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Status = "in_progress"
    output: list[OutputItem] = []
    usage: ResponseUsage | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[ResponseTool]
    tool_choice: str | ResponseToolChoice
    parallel_tool_calls: bool
    metadata: dict[str, str]
    previous_response_id: str | None
    store: bool


class ResponseEvent(Struct, omit_defaults=True):
    """Its type says which of the other fields it has."""

    type: str
    sequence_number: int
    response: Response | None = None
    output_index: int | None = None
    item: OutputItem | None = None
    item_id: str | None = None
    content_index: int | None = None
    part: OutputText | ReasoningText | None = None
    delta: str | None = None
    text: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    logprobs: list[TokenLogprob] | None = None


class DeletedResponse(Struct, tag_field="object", tag="response"):
    id: str
    deleted: bool = True
