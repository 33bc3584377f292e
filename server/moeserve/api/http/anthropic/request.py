"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any, Literal

from msgspec import Struct

from moeserve.api.http.call import encode_json
from moeserve.api.http.content import ContentPart, join_text
from moeserve.frontend.chat.conversation import (
    Chat,
    Constraint,
    Message,
    NamedTool,
    Role,
    Tool,
    ToolCall,
    ToolChoice,
)
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest, Sampling

# Claude Code opens its system prompt with this block, which differs each time and so defeats the cache.
_BILLING_BLOCK = "x-anthropic-billing-header"


class InputBlock(ContentPart):
    """Text, thinking, tool_use or tool_result."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock]

    def convert(self, first: bool) -> list[Message]:
        """Each tool result becomes a message of its own, ahead of the turn's text."""
        # Some templates hoist a later system message to the top, which would change the cached prefix.
        role: Role = "user" if self.role == "system" and not first else self.role
        if isinstance(self.content, str):
            return [Message(role, self.content)]
        results, calls, thoughts, texts = [], [], [], []
        for block in self.content:
            if block.type == "tool_result":
                results.append(
                    Message("tool", join_text(block.content, "messages"), tool_call_id=block.tool_use_id)
                )
            elif block.type == "tool_use":
                calls.append(
                    ToolCall(block.id or "", block.name or "", encode_json(block.input or {}).decode())
                )
            elif block.type == "thinking":
                thoughts.append(block.thinking or "")
            elif block.type != "redacted_thinking":
                texts.append(block)
        if results and not (texts or calls):
            return results
        return [
            *results,
            Message(role, join_text(texts, "messages"), "\n".join(thoughts) or None, tuple(calls)),
        ]


class InputTool(Struct):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = (
        None  # tools that Anthropic's servers run have none, and are left out
    )
    strict: bool | None = None


class ToolRule(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def convert(self) -> ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice of type `tool` needs a name.", "tool_choice")
        return NamedTool(self.name)


class ThinkingRule(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class OutputSchema(Struct):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class OutputConfig(Struct):
    format: OutputSchema | None = None
    effort: str | None = None


class CountTokensRequest(Struct, kw_only=True):
    model: str | None = None
    messages: list[InputMessage]
    system: str | list[ContentPart] | None = None
    tools: list[InputTool] | None = None
    tool_choice: ToolRule | None = None
    thinking: ThinkingRule | None = None
    output_config: OutputConfig | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self) -> Chat:
        if not self.messages:
            raise InvalidRequest("messages must not be empty.", "messages")
        system = [Message("system", text)] if (text := self._system_text()) else []
        turns = [message for i, turn in enumerate(self.messages) for message in turn.convert(first=i == 0)]
        rule = self.tool_choice or ToolRule()
        return Chat(
            messages=system + turns,
            tools=[
                Tool(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools or ()
                if tool.input_schema is not None
            ],
            tool_choice=rule.convert(),
            parallel_tool_calls=not rule.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
            template_kwargs=self.chat_template_kwargs or {},
            continue_final_message=turns[-1].role == "assistant" and bool(turns[-1].content),
        )

    def _system_text(self) -> str:
        if isinstance(self.system, list):
            return join_text(
                [part for part in self.system if not (part.text or "").startswith(_BILLING_BLOCK)], "system"
            )
        return self.system or ""

    def _effort(self) -> str | None:
        if self.thinking is None:
            return None
        if self.thinking.type == "disabled":
            return "none"
        return (self.output_config and self.output_config.effort) or "high"


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: list[str] | None = None
    output_format: OutputSchema | None = None  # the older place of output_config.format
    cache_salt: str | None = None

    def convert(self, request_id: str) -> GenerationRequest:
        form = (self.output_config and self.output_config.format) or self.output_format
        return GenerationRequest(
            request_id=request_id,
            model=self.model,
            chat=self.chat(),
            sampling=Sampling(
                max_tokens=self.max_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                stop=self.stop_sequences or (),
                thinking_token_budget=self.thinking.budget_tokens if self.thinking else None,
            ),
            constraint=Constraint("json_schema", form.schema, "output_config") if form else None,
            cache_salt=self.cache_salt,
        )
