"""The tokenizer's routes, for tools that have no copy of it."""

from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.call import Call
from moeserve.api.http.openai.chat_request import (
    ChatMessage,
    ChatRequest,
    ChatTool,
    ChatToolChoice,
    ThinkingSwitch,
)
from moeserve.api.http.openai.options import ResponseFormat
from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.errors import InvalidRequest

_CHAT_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "reasoning_effort",
    "thinking",
    "response_format",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class TokenizeRequest(Struct):
    model: str | None = None
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    reasoning_effort: str | int | None = None
    thinking: ThinkingSwitch | None = None
    response_format: ResponseFormat | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    def subject(self) -> str | Chat:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if self.prompt is not None:
            return self.prompt
        return ChatRequest(**{field: getattr(self, field) for field in _CHAT_FIELDS}).chat()


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str | None] | None


class DetokenizeRequest(Struct):
    tokens: list[int]
    model: str | None = None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    tokenizer_class: str | None
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    chat_template: str | None


async def tokenize(call: Call, body: TokenizeRequest) -> Tokens:
    """The token ids of a prompt, or of a chat after its template."""
    call.frontend.check_model_name(body.model)
    tokens = await call.frontend.tokenize(body.subject(), body.add_special_tokens)
    model = call.frontend.model
    spelt = list(map(model.tokenizer.backend.id_to_token, tokens)) if body.return_token_strs else None
    return Tokens(tokens, len(tokens), model.max_model_len, spelt)


async def detokenize(call: Call, body: DetokenizeRequest) -> Detokenized:
    """The text of some token ids, special tokens included."""
    call.frontend.check_model_name(body.model)
    return Detokenized(await call.frontend.detokenize(body.tokens))


async def tokenizer_info(call: Call) -> TokenizerInfo:
    """The special tokens and the chat template."""
    model = call.frontend.model
    tokenizer = model.tokenizer
    named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
    return TokenizerInfo(tokenizer.config.get("tokenizer_class"), *named, model.chat_format.template)
