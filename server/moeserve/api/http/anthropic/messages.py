"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from moeserve.api.http.anthropic.request import CountTokensRequest, MessagesRequest
from moeserve.api.http.blocks import Change, ContentBlock, ContentBlocks, blocks_of
from moeserve.api.http.call import Call, EventStream, named_event
from moeserve.api.http.errors import AnthropicErrorReply
from moeserve.frontend.errors import RequestError
from moeserve.frontend.events import Finish, Update
from moeserve.frontend.generation import Generation

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]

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


class Stop(Struct):
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None


class MessageReply(Stop, tag="message", kw_only=True):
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
    return replier.message(blocks_of(update.deltas), _stop(update.finish))


async def count_tokens(call: Call, body: CountTokensRequest) -> TokenCount:
    """The length of the prompt that the same body would make at /v1/messages."""
    call.frontend.check_model_name(body.model)
    return TokenCount(len(await call.frontend.tokenize(body.chat())))


class _MessageReplier:
    def __init__(self, call: Call, body: MessagesRequest, generation: Generation) -> None:
        self.generation = generation
        self._id = f"msg_{call.request_id}"
        self._model = call.model_name(body.model)
        self._blocks = ContentBlocks()

    def message(self, blocks: list[ContentBlock], stop: Stop) -> MessageReply:
        content = [_output_block(block) for block in blocks]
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
        events = [MessageEvent("message_start", self.message([], Stop()))] if update.prompt else []
        events += map(_block_event, self._blocks.feed(update.deltas, last=update.finish is not None))
        if update.finish:
            stop = msgspec.structs.asdict(_stop(update.finish))
            events.append(MessageEvent("message_delta", delta=stop, usage=self._usage()))
        return b"".join(named_event(event.type, event) for event in events)

    def finish(self) -> bytes:
        return named_event("message_stop", MessageEvent("message_stop"))

    def fail(self, error: RequestError) -> bytes:
        return named_event("error", AnthropicErrorReply.of(error))

    def _usage(self) -> MessageUsage:
        usage = self.generation.usage
        return MessageUsage(
            usage.prompt_tokens - usage.cached_tokens, usage.cached_tokens, usage.completion_tokens
        )


def _stop(finish: Finish | None) -> Stop:
    assert finish is not None
    if finish.reason == "stop" and isinstance(finish.matched, str):
        return Stop("stop_sequence", finish.matched)
    return Stop(_STOP_REASONS[finish.reason])


def _block_event(change: Change) -> MessageEvent:
    what, block = change
    if what == "open":
        return MessageEvent("content_block_start", index=block.index, content_block=_output_block(block))
    if what == "close":
        return MessageEvent("content_block_stop", index=block.index)
    kind, field = _DELTAS[block.kind]
    return MessageEvent(
        "content_block_delta", index=block.index, delta={"type": kind, field: block.pieces[-1]}
    )


def _output_block(block: ContentBlock) -> OutputBlock:
    if block.kind == "reasoning":
        return ThinkingBlock(block.text, signature="")
    if block.kind == "text":
        return TextBlock(block.text)
    try:
        return ToolUseBlock(
            block.call_id, block.name, msgspec.json.decode(block.text or "{}", type=dict[str, Any])
        )
    except (msgspec.DecodeError, RecursionError):
        # `input` must be an object, and a call that was cut short is not. Its text is kept rather than lost.
        return TextBlock(f"{block.name}({block.text}")
