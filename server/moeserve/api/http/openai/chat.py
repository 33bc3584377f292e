"""POST /v1/chat/completions."""

from typing import Literal

from msgspec import Struct

from moeserve.api.http.call import Call, EventStream
from moeserve.api.http.content import join_text
from moeserve.api.http.openai.chat_request import ChatRequest, NamedToolChoice
from moeserve.api.http.openai.replies import Envelope, PromptLogprobs, Replier, prompt_logprobs, token_label
from moeserve.frontend.chat.conversation import CallStart, Delta, ReasoningDelta, TextDelta, join_deltas
from moeserve.frontend.events import Candidate, Prompt, Update
from moeserve.frontend.generation import Generation


class CalledFunction(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None


class CalledTool(Struct, omit_defaults=True):
    """In a stream, only a call's first piece has its id, type and name."""

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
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


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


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
        self._echo = join_text(last.content, "messages") if body.echo and last.role == "assistant" else ""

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
        if said or update.finish or update.logprobs or self._body.return_token_ids:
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
        calls = [
            CalledTool(CalledFunction(call.arguments, call.name), call.id, "function")
            for call in reply.tool_calls
        ]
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
                calls.append(CalledTool(CalledFunction("", delta.name), delta.id, "function", delta.index))
            elif calls and calls[-1].index == delta.index:
                calls[-1].function.arguments += delta.text
            else:
                calls.append(CalledTool(CalledFunction(delta.text), index=delta.index))
        merged.tool_calls = calls or None
        return merged

    def _complete(self, choice: _Choice, update: Update) -> None:
        if finish := update.finish:
            named = finish.reason == "tool_calls" and isinstance(self._body.tool_choice, NamedToolChoice)
            choice.finish_reason, choice.stop_reason = "stop" if named else finish.reason, finish.matched
        if update.logprobs is not None:
            tokens = [
                TokenLogprob(
                    *self._describe(token), [TopLogprob(*self._describe(other)) for other in token.top]
                )
                for token in update.logprobs
            ]
            choice.logprobs = ChatLogprobs(tokens)
        if self._body.return_token_ids:
            choice.token_ids = update.token_ids

    def _describe(self, token: Candidate) -> tuple[str, float, list[int]]:
        return token_label(token, self._body), token.logprob, list(token.utf8)

    def _describe_prompt(self, reply: _ChatEnvelope, prompt: Prompt | None) -> None:
        if prompt and self._body.return_token_ids:
            reply.prompt_token_ids = prompt.token_ids
        if prompt and prompt.logprobs is not None:
            reply.prompt_logprobs = prompt_logprobs(prompt)
