"""POST /v1/responses."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from moeserve.api.http.blocks import Change, ContentBlock, ContentBlocks, blocks_of
from moeserve.api.http.call import Call, EventStream, named_event
from moeserve.api.http.errors import status_of
from moeserve.api.http.openai.replies import CachedTokens, ReasoningTokens
from moeserve.api.http.openai.responses_request import FunctionChoice, ResponseRequest, ResponseTool
from moeserve.frontend.errors import RequestError
from moeserve.frontend.events import Finish, Update
from moeserve.frontend.generation import Generation

Status = Literal["in_progress", "completed", "incomplete", "failed"]

_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_PIECE_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []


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


class FunctionCallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem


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
    tool_choice: str | FunctionChoice
    parallel_tool_calls: bool
    metadata: dict[str, str]
    store: bool = False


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
    logprobs: list[Any] | None = None


async def create_response(call: Call, body: ResponseRequest) -> Response | EventStream:
    """Reply to a conversation, in the Responses format. Nothing is stored."""
    replier = _ResponseReplier(call, body, await call.generate(body.convert(call.request_id)))
    if body.stream:
        return replier
    (update,) = await replier.generation.collect()
    return replier.ended(blocks_of(update.deltas), update.finish)


class _ResponseReplier:
    def __init__(self, call: Call, body: ResponseRequest, generation: Generation) -> None:
        self.generation = generation
        self._request_id = call.request_id
        self._blocks = ContentBlocks()
        self._numbers = count()
        self._opened = Response(
            id=f"resp_{call.request_id}",
            created_at=int(time.time()),
            model=call.model_name(body.model),
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=body.temperature,
            top_p=body.top_p,
            tools=body.functions,
            tool_choice=body.tool_choice or "auto",
            parallel_tool_calls=body.parallel_tool_calls is not False,
            metadata=body.metadata or {},
        )

    def ended(self, blocks: list[ContentBlock], finish: Finish | None) -> Response:
        usage = self.generation.usage
        cut_short = finish is not None and finish.reason == "length"
        return replace(
            self._opened,
            status="incomplete" if cut_short else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut_short else None,
            output=[self._item(block, _final_status(cut_short and block is blocks[-1])) for block in blocks],
            usage=ResponseUsage(
                usage.prompt_tokens,
                usage.completion_tokens,
                usage.prompt_tokens + usage.completion_tokens,
                InputTokens(usage.cached_tokens),
                ReasoningTokens(usage.reasoning_tokens),
            ),
        )

    def encode(self, update: Update) -> bytes:
        events = []
        if update.prompt:
            events += [self._event(name, response=self._opened) for name in ("created", "in_progress")]
        for change in self._blocks.feed(update.deltas, last=False):
            events += self._change_events(change, "completed")
        if update.finish:
            for change in self._blocks.feed([], last=True):
                events += self._change_events(change, _final_status(update.finish.reason == "length"))
            response = self.ended(self._blocks.all, update.finish)
            events.append(self._event(response.status, response=response))
        return b"".join(events)

    def finish(self) -> bytes:
        return b""

    def fail(self, error: RequestError) -> bytes:
        code = "rate_limit_exceeded" if status_of(error) == 429 else "server_error"
        failed = replace(self._opened, status="failed", error={"code": code, "message": str(error)})
        return self._event("failed", response=failed)

    def _change_events(self, change: Change, status_if_closed: Status) -> Iterator[bytes]:
        what, block = change
        has_part = block.kind != "call"
        pieces = _PIECE_EVENTS[block.kind]
        place: dict[str, Any] = {"output_index": block.index, "item_id": self._item_id(block)}
        place |= {"content_index": 0} if has_part else {}
        scores: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        if what == "grow":
            yield self._event(f"{pieces}.delta", delta=block.pieces[-1], **place, **scores)
        elif what == "open":
            yield self._event(
                "output_item.added", output_index=block.index, item=self._item(block, "in_progress")
            )
            if has_part:
                yield self._event("content_part.added", part=_part(block), **place)
        else:
            whole = {"text": block.text} if has_part else {"name": block.name, "arguments": block.text}
            yield self._event(f"{pieces}.done", **whole, **place, **scores)
            if has_part:
                yield self._event("content_part.done", part=_part(block), **place)
            yield self._event(
                "output_item.done", output_index=block.index, item=self._item(block, status_if_closed)
            )

    def _event(self, name: str, /, **fields: Any) -> bytes:
        event = ResponseEvent(f"response.{name}", next(self._numbers), **fields)
        return named_event(event.type, event)

    def _item_id(self, block: ContentBlock) -> str:
        return f"{_ITEM_PREFIXES[block.kind]}_{self._request_id}_{block.index}"

    def _item(self, block: ContentBlock, status: Status) -> OutputItem:
        if block.kind == "call":
            return FunctionCallItem(self._item_id(block), status, block.call_id, block.name, block.text)
        parts: list[Any] = [] if status == "in_progress" else [_part(block)]
        return (MessageItem if block.kind == "text" else ReasoningItem)(self._item_id(block), status, parts)


def _part(block: ContentBlock) -> OutputText | ReasoningText:
    return OutputText(block.text) if block.kind == "text" else ReasoningText(block.text)


def _final_status(cut_short: bool) -> Status:
    return "incomplete" if cut_short else "completed"
