"""The body of POST /v1/chat/completions."""

from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.call import encode_json
from moeserve.api.http.content import ContentPart, Transcript, read_parts
from moeserve.api.http.fields import Checked, Unsupported, unsupported
from moeserve.api.http.openai.custom_tools import InputFormat, custom_arguments, custom_tool
from moeserve.api.http.openai.options import Options
from moeserve.api.http.toolset import ToolSet
from moeserve.frontend.chat.conversation import Chat, NamedTool, Task, Tool, ToolCall, ToolChoice
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest


class FunctionDefinition(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomDefinition(Struct):
    name: str
    description: str | None = None
    format: InputFormat | None = None


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None

    def convert(self, field: str = "tools") -> Tool:
        if self.type == "function" and (function := self.function):
            return Tool(function.name, function.description, function.parameters, function.strict)
        if self.type == "custom" and (custom := self.custom):
            return custom_tool(custom.name, custom.description, custom.format)
        raise InvalidRequest(f"{field} has a tool without its `{self.type}`.", field)


class AllowedTools(Struct):
    tools: list[ChatTool]
    mode: Literal["auto", "required"] = "auto"


class ChatToolChoice(ChatTool):
    type: Literal["function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


class PastFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCustom(Struct):
    name: str
    input: str = ""


class PastToolCall(Struct):
    id: str | None = None
    function: PastFunction | None = None
    custom: PastCustom | None = None

    def convert(self) -> ToolCall:
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, custom_arguments(self.custom.input))
        if not self.function:
            raise InvalidRequest("messages has a tool call without its `function`.", "messages")
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else encode_json(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class ChatMessage(Checked):
    role: Literal["system", "developer", "latest_reminder", "user", "assistant", "tool"]
    content: str | list[ContentPart | str] | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None
    # DeepSeek's: continue this message; tools that it brings; a quick instruction.
    prefix: bool | None = None
    tools: list[ChatTool] | None = None
    task: Task | None = None
    audio: Unsupported = None
    function_call: Unsupported = None

    def add_to(self, transcript: Transcript, tools: ToolSet) -> None:
        transcript.add(
            self.role,
            read_parts(self.content, "messages") + read_parts(self.refusal, "messages"),
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=tuple(call.convert() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id,
            name=self.name,
            tools=tuple(new for tool in self.tools or () for new in tools.define(tool.convert("messages"))),
            task=self.task,
        )


class ThinkingSwitch(Struct):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None


class ChatRequest(Options, kw_only=True):
    messages: list[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: list[ChatTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | int | None = None
    thinking: ThinkingSwitch | None = None  # DeepSeek's
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    modalities: list[Literal["text"]] | None = None
    chat_template: Unsupported = None
    functions: Unsupported = None
    function_call: Unsupported = None
    audio: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None

    def convert(self, request_id: str) -> GenerationRequest:
        if self.web_search_options is not None:  # even an empty one asks for a search
            raise unsupported("web_search_options")
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs `logprobs` to be true.", "top_logprobs")
        request = self.to_request(
            request_id,
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            chat=self.chat(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
        )
        if self.thinking and self.thinking.budget_tokens is not None:
            request.sampling.thinking_token_budget = self.thinking.budget_tokens
        return request

    def chat(self) -> Chat:
        transcript, tools = Transcript("messages"), ToolSet(tool.convert() for tool in self.tools or ())
        for message in self.messages:
            message.add_to(transcript, tools)
        choice, allowed = self._choice()
        variables: dict[str, Any] = {"documents": self.documents} if self.documents else {}
        if self.thinking:
            variables["thinking"] = self.thinking.type != "disabled"
        return Chat(
            messages=transcript.finish(),
            tools=tools.tools,
            tool_choice=choice,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
            processor_kwargs=self.mm_processor_kwargs or {},
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=self._has_prefix() or bool(self.continue_final_message),
            constraint=self.constraint(),
        )

    def _has_prefix(self) -> bool:
        if not self.messages or not self.messages[-1].prefix:
            return False
        if self.messages[-1].role != "assistant":
            raise InvalidRequest("Only an assistant's message in messages can be a `prefix`.", "messages")
        return True

    def _choice(self) -> tuple[ToolChoice, frozenset[str] | None]:
        choice = self.tool_choice
        if not isinstance(choice, ChatToolChoice):
            return choice or "auto", None
        if choice.type != "allowed_tools" or choice.allowed_tools is None:
            return NamedTool(choice.convert("tool_choice").name), None
        names = frozenset(tool.convert("tool_choice").name for tool in choice.allowed_tools.tools)
        return choice.allowed_tools.mode, names
