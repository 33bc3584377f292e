"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from moeserve.api.http.anthropic.history import InputMessage, messages_of
from moeserve.api.http.anthropic.tools import InputTool, ToolRule, declared_tools
from moeserve.api.http.content import ContentPart, Transcript, read_parts
from moeserve.api.http.fields import Checked, SamplingFields, Unsupported
from moeserve.frontend.chat.conversation import Chat, Constraint, Message
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest

# Claude Code opens its system prompt with this line, which differs each time and so defeats the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header.*\n*")


class ThinkingRule(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None

    @property
    def is_on(self) -> bool:
        """On a model without `between_tools`, Anthropic turns thinking off too."""
        return self.type in ("enabled", "adaptive")


class OutputSchema(Struct):
    schema: dict[str, Any]
    type: Literal["json_schema"] = "json_schema"


class OutputConfig(Checked):
    format: OutputSchema | None = None
    effort: str | int | None = None
    task_budget: Unsupported = None


class KeptTurns(Struct):
    type: str
    value: int | None = None


class ContextEdit(Struct):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns | None = None

    def apply(self, messages: list[Message]) -> list[Message]:
        if not isinstance(self.keep, KeptTurns) or self.keep.value is None:
            return messages
        thinking = [i for i, message in enumerate(messages) if message.reasoning]
        cleared = set(thinking[: max(len(thinking) - self.keep.value, 0)])
        return [replace(m, reasoning=None) if i in cleared else m for i, m in enumerate(messages)]


class ContextManagement(Struct):
    edits: list[ContextEdit] = []


class Resumption(Struct):
    type: Literal["disabled"]


class CountTokensRequest(SamplingFields, kw_only=True):
    messages: list[InputMessage]
    system: str | list[ContentPart] | None = None
    tools: list[InputTool] | None = None
    tool_choice: ToolRule | None = None
    thinking: ThinkingRule | None = None
    output_config: OutputConfig | None = None
    output_format: OutputSchema | None = None  # the older place of output_config.format
    context_management: ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    resumption: Resumption | None = None
    compaction: Unsupported = None
    container: Unsupported = None
    mcp_servers: Unsupported = None
    thread: Unsupported = None

    def chat(self) -> Chat:
        tools = declared_tools(self.tools or [])
        turns = messages_of(self.messages, tools)
        if not turns:
            raise InvalidRequest("messages must not be empty.", "messages")
        for edit in self.context_management.edits[-1:] if self.context_management else ():
            turns = edit.apply(turns)
        rule, last = self.tool_choice or ToolRule(), turns[-1]
        form = (self.output_config and self.output_config.format) or self.output_format
        return Chat(
            messages=self._system() + turns,
            tools=tools.tools,
            tool_choice=rule.convert(),
            allowed_tools=tools.allowed,
            parallel_tool_calls=not rule.disable_parallel_tool_use,
            template_kwargs=self._thinking_variables() | (self.chat_template_kwargs or {}),
            continue_final_message=last.role == "assistant" and bool(last.content) and not last.tool_calls,
            constraint=Constraint("json_schema", form.schema, "output_config") if form else None,
        )

    def _system(self) -> list[Message]:
        given = read_parts(self.system, "system")
        cleaned = (_BILLING_LINE.sub("", part) if isinstance(part, str) else part for part in given)
        transcript = Transcript("system")
        if parts := [part for part in cleaned if part]:
            transcript.add("system", parts)
        return transcript.finish()

    def _thinking_variables(self) -> dict[str, Any]:
        """Here an effort does not turn thinking on, and thinking without one leaves the model's default."""
        configs = [self.output_config, *(turn.output_config for turn in self.messages)]
        efforts = [config.effort for config in configs if config and config.effort is not None]
        variables: dict[str, Any] = {"reasoning_effort": efforts[-1]} if efforts else {}
        return variables | ({"thinking": self.thinking.is_on} if self.thinking else {})


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None

    def convert(self, request_id: str) -> GenerationRequest:
        chat = self.chat()
        # Claude Code asks for 32,000 tokens whatever the context is.
        request = self.to_request(
            request_id, self.max_tokens, chat=chat, constraint=chat.constraint, cut_at_context_end=True
        )
        request.sampling.stop = [*request.sampling.stop, *(self.stop_sequences or ())]
        if self.thinking and self.thinking.budget_tokens is not None:
            request.sampling.thinking_token_budget = self.thinking.budget_tokens
        return request
