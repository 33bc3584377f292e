"""The body of POST /v1/chat/completions."""

from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.call import encode_json
from moeserve.api.http.content import ContentPart, join_text
from moeserve.api.http.openai.options import Options, Unsupported, refuse_unsupported
from moeserve.frontend.chat.conversation import Chat, Message, NamedTool, Tool, ToolCall, ToolChoice
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastToolCall(Struct):
    function: PastFunction
    id: str | None = None

    def convert(self) -> ToolCall:
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else encode_json(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None

    def convert(self) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=join_text(self.content, "messages"),
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=tuple(call.convert() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class ChatTool(Struct):
    function: Tool
    type: Literal["function"] = "function"


class NamedToolChoice(Struct):
    function: NamedTool
    type: Literal["function"] = "function"


class ChatRequest(Options, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: Unsupported = None
    functions: Unsupported = None
    audio: Unsupported = None
    web_search_options: Unsupported = None

    def convert(self, request_id: str) -> GenerationRequest:
        refuse_unsupported(self, "chat_template", "functions", "audio", "web_search_options")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs `logprobs` to be true.", "top_logprobs")
        return self.to_request(
            request_id,
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            chat=self.chat(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )

    def chat(self) -> Chat:
        choice: ToolChoice = (
            self.tool_choice.function
            if isinstance(self.tool_choice, NamedToolChoice)
            else self.tool_choice or "auto"
        )
        documents = {"documents": self.documents} if self.documents else {}
        return Chat(
            messages=[message.convert() for message in self.messages],
            tools=[tool.function for tool in self.tools or ()],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=documents | (self.chat_template_kwargs or {}),
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
        )
