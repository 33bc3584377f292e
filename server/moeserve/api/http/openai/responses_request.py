"""The body of POST /v1/responses. Nothing is stored, so each request brings its whole history."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.content import ContentPart, join_text
from moeserve.api.http.openai.options import Unsupported, refuse_unsupported
from moeserve.frontend.chat.conversation import (
    Chat,
    Constraint,
    Message,
    NamedTool,
    Tool,
    ToolCall,
    ToolChoice,
)
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest, Sampling


class InputItem(Struct):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None

    def convert(self) -> Message:
        if self.type == "reasoning":
            return Message("assistant", reasoning=join_text(self.content or self.summary, "input"))
        if self.type == "function_call":
            call = ToolCall(self.call_id or "", self.name or "", self.arguments or "{}")
            return Message("assistant", tool_calls=(call,))
        if self.type == "function_call_output":
            return Message("tool", join_text(self.output, "input"), tool_call_id=self.call_id)
        return Message("system" if self.role == "developer" else self.role, join_text(self.content, "input"))


class ResponseTool(Struct, omit_defaults=True):
    """Tools of other types than `function` are left out: this server runs none itself."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionChoice(Struct):
    name: str
    type: Literal["function"] = "function"


class Reasoning(Struct):
    effort: str | None = None


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema" and self.schema is None:
            raise InvalidRequest("text.format.schema is missing.", "text")
        return None if self.type == "text" else Constraint(self.type, self.schema, "text")


class TextOptions(Struct):
    format: TextFormat | None = None


class ResponseRequest(Struct, kw_only=True):
    model: str | None = None
    input: str | list[InputItem]
    instructions: str | None = None
    stream: bool | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    previous_response_id: Unsupported = None
    conversation: Unsupported = None
    prompt: Unsupported = None
    background: Unsupported = None
    top_logprobs: Unsupported = None

    @property
    def functions(self) -> list[ResponseTool]:
        return [tool for tool in self.tools or () if tool.type == "function"]

    def convert(self, request_id: str) -> GenerationRequest:
        refuse_unsupported(
            self, "previous_response_id", "conversation", "prompt", "background", "top_logprobs"
        )
        return GenerationRequest(
            request_id=request_id,
            model=self.model,
            chat=self._chat(),
            sampling=Sampling(
                max_tokens=self.max_output_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                seed=self.seed,
            ),
            constraint=self.text.format.constraint() if self.text and self.text.format else None,
            truncate_prompt_tokens=-1 if self.truncation == "auto" else None,
            priority=self.priority or 0,
            cache_salt=self.cache_salt,
        )

    def _chat(self) -> Chat:
        if not all(tool.name for tool in self.functions):
            raise InvalidRequest("tools has a function without a name.", "tools")
        items = [InputItem(content=self.input)] if isinstance(self.input, str) else self.input
        system = [Message("system", self.instructions)] if self.instructions else []
        choice: ToolChoice = (
            NamedTool(self.tool_choice.name)
            if isinstance(self.tool_choice, FunctionChoice)
            else self.tool_choice or "auto"
        )
        return Chat(
            messages=system + _join_assistant_turns([item.convert() for item in items]),
            tools=[
                Tool(tool.name or "", tool.description, tool.parameters, tool.strict)
                for tool in self.functions
            ],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            template_kwargs=self.chat_template_kwargs or {},
        )


def _join_assistant_turns(messages: list[Message]) -> list[Message]:
    """One turn's reasoning, text and calls come as separate items, but templates want them in one message."""
    joined: list[Message] = []
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        parts = list(group)
        if not is_assistant:
            joined += parts
            continue
        content = "\n".join(part.content for part in parts if part.content)
        reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
        calls = tuple(call for part in parts for call in part.tool_calls)
        joined.append(Message("assistant", content, reasoning or None, calls))
    return joined
