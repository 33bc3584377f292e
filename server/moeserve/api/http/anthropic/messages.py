"""POST /v1/messages and /v1/messages/count_tokens."""

import json
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from moeserve.api.http.anthropic.request import CountTokensRequest, MessagesRequest
from moeserve.api.http.blocks import Change, ContentBlock, ContentBlocks, blocks_of
from moeserve.api.http.call import Call, EventStream, named_event
from moeserve.api.http.content import pack_thought
from moeserve.api.http.errors import AnthropicErrorReply
from moeserve.api.http.heartbeat import Heartbeat
from moeserve.frontend.errors import RequestError
from moeserve.frontend.events import Finish, Update
from moeserve.frontend.generation import Generation

StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]

_STOP_REASONS: dict[str, StopReason] = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class TextBlock(Struct, tag="text"):
    text: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


OutputBlock = ThinkingBlock | TextBlock | ToolUseBlock


class MessageUsage(Struct):
    input_tokens: int  # without the cached ones
    cache_read_input_tokens: int
    output_tokens: int


class StopCause(Struct):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageReply(StopCause, tag="message", kw_only=True):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[OutputBlock]
    usage: MessageUsage


class MessageEvent(Struct, omit_defaults=True):
    """Its type says which of the other fields it has."""

    type: str
    message: MessageReply | None = None
    index: int | None = None
    content_block: OutputBlock | None = None
    delta: dict[str, str | None] | None = None
    usage: MessageUsage | None = None


class TokenCount(Struct):
    input_tokens: int


async def create_message(call: Call, body: MessagesRequest) -> MessageReply | EventStream:
    """Reply to a conversation, in Anthropic's format."""
    replier = _MessageReplier(call, body, await call.generate(body.convert(call.request_id)))
    if body.stream:
        return replier
    (update,) = await replier.generation.collect()
    return replier.message(blocks_of(update.deltas), replier.stop(update.finish))


async def count_tokens(call: Call, body: CountTokensRequest) -> TokenCount:
    """The length of the prompt that the same body would make at /v1/messages."""
    call.frontend.check_model_name(body.model)
    return TokenCount(len(await call.frontend.tokenize(body.chat())))


class _MessageReplier:
    def __init__(self, call: Call, body: MessagesRequest, generation: Generation) -> None:
        self.generation = generation
        self._id = f"msg_{call.request_id}"
        self._model = call.model_name(body.model)
        self._max_tokens = body.max_tokens
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks = ContentBlocks()
        self._heartbeat = Heartbeat()

    def message(self, blocks: list[ContentBlock], stop: StopCause) -> MessageReply:
        content = [self._output_block(block) for block in blocks]
        return MessageReply(
            stop.stop_reason,
            stop.stop_sequence,
            id=self._id,
            role="assistant",
            model=self._model,
            content=content,
            usage=self._usage(),
        )

    def encode(self, update: Update) -> bytes:
        events = [MessageEvent("message_start", self.message([], StopCause()))] if update.prompt else []
        for change in self._blocks.feed(update.deltas, last=update.finish is not None):
            events += self._block_events(change)
        if update.finish:
            stop = msgspec.structs.asdict(self.stop(update.finish))
            events.append(MessageEvent("message_delta", delta=stop, usage=self._usage()))
        if self._heartbeat.due(bool(events)):
            events.append(MessageEvent("ping"))
        return b"".join(named_event(event.type, event) for event in events)

    async def finish(self) -> bytes:
        return named_event("message_stop", MessageEvent("message_stop"))

    def fail(self, error: RequestError) -> bytes:
        return named_event("error", AnthropicErrorReply.of(error))

    def _usage(self) -> MessageUsage:
        usage = self.generation.usage
        return MessageUsage(
            usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens
        )

    def stop(self, finish: Finish | None) -> StopCause:
        assert finish is not None
        if finish.reason == "stop" and isinstance(finish.matched, str):
            return StopCause("stop_sequence", finish.matched)
        if finish.reason == "length" and self.generation.usage.completion_tokens < self._max_tokens:
            return StopCause("model_context_window_exceeded")
        return StopCause(_STOP_REASONS[finish.reason])

    def _block_events(self, change: Change) -> Iterator[MessageEvent]:
        what, block = change
        hidden = self._hides_thinking and block.kind == "reasoning"
        if what == "open":
            yield MessageEvent(
                "content_block_start", index=block.index, content_block=self._output_block(block)
            )
        elif what == "close":
            if hidden:
                signature: dict[str, str | None] = {
                    "type": "signature_delta",
                    "signature": pack_thought(block.text),
                }
                yield MessageEvent("content_block_delta", index=block.index, delta=signature)
            yield MessageEvent("content_block_stop", index=block.index)
        elif not hidden:
            kind, field = _DELTAS[block.kind]
            yield MessageEvent(
                "content_block_delta", index=block.index, delta={"type": kind, field: block.pieces[-1]}
            )

    def _output_block(self, block: ContentBlock) -> OutputBlock:
        if block.kind == "call":
            return ToolUseBlock(block.call_id, block.name, json.loads(block.text or "{}"))
        if block.kind == "text":
            return TextBlock(block.text)
        if self._hides_thinking and block.text:  # the signature brings it back in the next turn
            return ThinkingBlock("", pack_thought(block.text))
        return ThinkingBlock(block.text, signature="")
