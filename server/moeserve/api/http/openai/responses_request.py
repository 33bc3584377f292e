"""The body of POST /v1/responses."""

from typing import Any, Literal

from msgspec.structs import replace

from moeserve.api.http.fields import Checked, SamplingFields, Unsupported
from moeserve.api.http.openai.responses_input import InputItem, Reasoning, TextOptions, messages_of
from moeserve.api.http.openai.responses_tools import ResponseTool, ResponseToolChoice, ResponseTools
from moeserve.frontend.chat.conversation import Chat, Message
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest

LOGPROBS = "message.output_text.logprobs"
PACKED_REASONING = "reasoning.encrypted_content"
# The templates' names for keeping the reasoning of earlier turns: Qwen's, DeepSeek's and GLM's.
_ALL_TURNS = {"preserve_thinking": True, "drop_thinking": False, "clear_thinking": False}


class CacheOptions(Checked):
    prewarm: Unsupported = None


class ResponseRequest(SamplingFields, kw_only=True):
    input: str | list[InputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: list[str] | None = None  # its other values concern items that this server never writes
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    prompt_cache_options: CacheOptions | None = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    background: Unsupported = None
    context_management: Unsupported = None
    moderation: Unsupported = None
    structured_outputs: Unsupported = None
    response_format: Unsupported = None

    @property
    def items(self) -> list[InputItem]:
        return [InputItem(content=self.input)] if isinstance(self.input, str) else self.input

    def includes(self, name: str) -> bool:
        return name in (self.include or ())

    def convert(self, request_id: str, items: list[InputItem], tools: ResponseTools) -> GenerationRequest:
        """`items` is the whole conversation, with what was stored of it."""
        chat = self._chat(items, tools)
        scored = self.includes(LOGPROBS) or self.top_logprobs
        if scored and chat.tools and chat.tool_choice != "none":
            field = "top_logprobs" if self.top_logprobs else "include"
            raise InvalidRequest(
                f"{field} asks for logprobs, which are not supported together with tools.", field
            )
        return self.to_request(
            request_id,
            self.max_output_tokens,
            chat=chat,
            constraint=chat.constraint,
            logprobs=(self.top_logprobs or 0) if scored else None,
        )

    def _chat(self, items: list[InputItem], tools: ResponseTools) -> Chat:
        system = [Message("system", self.instructions)] if self.instructions else []
        messages = system + messages_of(items, tools)
        if not messages:
            raise InvalidRequest("input must not be empty.", "input")
        settings: list[ResponseRequest | InputItem] = [
            self,
            *(i for i in items if i.kind == "configuration_update"),
        ]
        efforts = [each.reasoning.effort for each in settings if each.reasoning and each.reasoning.effort]
        formats = [each.text.format for each in settings if each.text and each.text.format]
        context = self.reasoning.context if self.reasoning else None
        choice, allowed = tools.choice(self.tool_choice)
        return Chat(
            messages=_without_earlier_thoughts(messages) if context == "current_turn" else messages,
            tools=tools.set.tools,
            tool_choice=choice,
            allowed_tools=tools.set.allowed if allowed is None else allowed,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=efforts[-1] if efforts else None,
            template_kwargs=(_ALL_TURNS if context == "all_turns" else {})
            | (self.chat_template_kwargs or {}),
            processor_kwargs=self.mm_processor_kwargs or {},
            constraint=formats[-1].constraint() if formats else None,
        )


def _without_earlier_thoughts(messages: list[Message]) -> list[Message]:
    turn = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
    return [replace(message, reasoning=None) for message in messages[:turn]] + messages[turn:]
