"""POST /v1/chat/completions."""

from typing import Literal

from msgspec import Struct

from moeserve.api.http.call import Call, EventStream
from moeserve.api.http.content import join_parts, read_parts
from moeserve.api.http.heartbeat import Heartbeat
from moeserve.api.http.openai.chat_request import ChatRequest
from moeserve.api.http.openai.custom_tools import custom_input
from moeserve.api.http.openai.replies import (
    Envelope,
    PromptLogprobs,
    Replier,
    TokenLogprob,
    prompt_logprobs,
    token_logprob,
)
from moeserve.frontend.chat.conversation import (
    CallStart,
    Delta,
    NamedTool,
    ReasoningDelta,
    TextDelta,
    join_deltas,
)
from moeserve.frontend.events import Prompt, Update
from moeserve.frontend.generation import Generation


class CalledFunction(Struct):
    name: str
    arguments: str


class CalledCustom(Struct):
    name: str
    input: str


class CalledTool(Struct, omit_defaults=True):
    """Always whole, even in a stream, so that no client can run half a call."""

    id: str
    type: Literal["function", "custom"]
    function: CalledFunction | None = None
    custom: CalledCustom | None = None
    index: int | None = None


class MessageDelta(Struct, omit_defaults=True, gc=False):
    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None  # vLLM's name
    reasoning_content: str | None = None  # SGLang's
    tool_calls: list[CalledTool] | None = None


class AssistantMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[CalledTool] | None = None


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class _Choice(Struct, kw_only=True, omit_defaults=True, gc=False):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatChunkChoice(_Choice):
    delta: MessageDelta


class _ChatEnvelope(Envelope):
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ChatCompletion(_ChatEnvelope, tag="chat.completion"):
    choices: list[ChatChoice]


class ChatCompletionChunk(_ChatEnvelope, tag="chat.completion.chunk"):
    choices: list[ChatChunkChoice]


async def create_chat_completion(call: Call, body: ChatRequest) -> ChatCompletion | EventStream:
    """Reply to a conversation, with reasoning and tool calls parsed out."""
    replier = _ChatReplier(call, body, await call.generate(body.convert(call.request_id)))
    return replier if body.stream else await call.frontend.whole_reply(replier.generation, replier.whole)


class _ChatReplier(Replier):
    chunk_type = ChatCompletionChunk
    id_prefix = "chatcmpl-"

    def __init__(self, call: Call, body: ChatRequest, generation: Generation) -> None:
        super().__init__(call, body, generation)
        self._body = body
        last = body.messages[-1]
        echoes = body.echo and last.role == "assistant"
        self._echo = join_parts(read_parts(last.content, "messages")) if echoes else ""
        chat = generation.request.chat
        assert chat is not None
        self._named = isinstance(chat.tool_choice, NamedTool)
        self._custom = {tool.name for tool in chat.tools if tool.freeform}
        self._heartbeat = Heartbeat()

    def whole(self, updates: list[Update]) -> ChatCompletion:
        choices = []
        for update in updates:
            choice = ChatChoice(
                self._message(update.deltas), index=update.index, logprobs=None, finish_reason=None
            )
            self._complete(choice, update)
            choices.append(choice)
        reply = ChatCompletion(*self.head, choices, *self.totals())
        self._describe_prompt(reply, updates[0].prompt)
        return reply

    def chunks(self, update: Update) -> list[Envelope]:
        chunks: list[Envelope] = []
        if update.prompt:
            opening = self._chunk(update.index, MessageDelta("assistant", self._echo))
            self._describe_prompt(opening, update.prompt)
            chunks.append(opening)
        delta = self._delta(update.deltas)
        said = delta.content or delta.reasoning or delta.tool_calls
        sends = bool(said or update.finish or update.logprobs or self._body.return_token_ids)
        if self._heartbeat.due(sends) or sends:
            chunk = self._chunk(update.index, delta)
            self._complete(chunk.choices[0], update)
            chunks.append(chunk)
        return chunks

    def _chunk(self, index: int, delta: MessageDelta) -> ChatCompletionChunk:
        return ChatCompletionChunk(
            *self.head, [ChatChunkChoice(delta, index=index, logprobs=None, finish_reason=None)]
        )

    def _message(self, deltas: list[Delta]) -> AssistantMessage:
        reply = join_deltas(deltas)
        reasoning = (reply.reasoning or None) if self._body.include_reasoning is not False else None
        calls = [self._called(call.id, call.name, call.arguments) for call in reply.tool_calls]
        text = self._echo + reply.text
        return AssistantMessage(
            "assistant", None if calls and not text else text, reasoning, reasoning, calls or None
        )

    def _delta(self, deltas: list[Delta]) -> MessageDelta:
        merged = MessageDelta()
        calls: list[CalledTool] = []
        for delta in deltas:
            if isinstance(delta, TextDelta):
                merged.content = (merged.content or "") + delta.text
            elif isinstance(delta, ReasoningDelta):
                if self._body.include_reasoning is not False:
                    merged.reasoning = merged.reasoning_content = (merged.reasoning or "") + delta.text
            elif isinstance(delta, CallStart):
                start = delta
            else:  # a call's arguments come in one piece, right after its start
                calls.append(self._called(start.id, start.name, delta.text, start.index))
        merged.tool_calls = calls or None
        return merged

    def _called(self, call_id: str, name: str, arguments: str, index: int | None = None) -> CalledTool:
        if name in self._custom:
            return CalledTool(
                call_id, "custom", custom=CalledCustom(name, custom_input(arguments)), index=index
            )
        return CalledTool(call_id, "function", CalledFunction(name, arguments), index=index)

    def _complete(self, choice: _Choice, update: Update) -> None:
        if finish := update.finish:
            named = finish.reason == "tool_calls" and self._named
            choice.finish_reason, choice.stop_reason = "stop" if named else finish.reason, finish.matched
        if update.logprobs is not None:
            as_ids = bool(self._body.return_tokens_as_token_ids)
            choice.logprobs = ChatLogprobs([token_logprob(token, as_ids) for token in update.logprobs])
        if self._body.return_token_ids:
            choice.token_ids = update.token_ids

    def _describe_prompt(self, reply: _ChatEnvelope, prompt: Prompt | None) -> None:
        if prompt and self._body.return_token_ids:
            reply.prompt_token_ids = prompt.token_ids
        if prompt and prompt.logprobs is not None:
            reply.prompt_logprobs = prompt_logprobs(prompt)
