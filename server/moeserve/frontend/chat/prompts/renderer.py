"""From a chat to its prompt, by the checkpoint's template or by DeepSeek's rules."""

from typing import Any

from msgspec.structs import replace

from moeserve.config.api import ChatSettings, Limits
from moeserve.frontend.chat.conversation import Chat, Message, NamedTool, Tool
from moeserve.frontend.chat.parsers.calls import NAME
from moeserve.frontend.chat.parsers.dialects import DIALECTS, dialect_of_template, to_json
from moeserve.frontend.chat.prompts.deepseek import ENCODERS, DeepSeekPrompts
from moeserve.frontend.chat.prompts.files import find_template, special_tokens
from moeserve.frontend.chat.prompts.template import Template
from moeserve.frontend.chat.prompts.templated import TemplatedPrompts
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.input import bounded_json
from moeserve.frontend.tokenizer import Tokenizer

_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and DeepSeek's


class PromptRenderer:
    def __init__(self, tokenizer: Tokenizer, model_type: str, settings: ChatSettings, limits: Limits) -> None:
        self._limits = limits
        self._default_variables = _with_both_switches(settings.default_chat_template_kwargs)
        self.template = find_template(tokenizer.folder, tokenizer.config, settings.chat_template)

        encoder = ENCODERS.get(model_type.removesuffix("_text"))
        # DeepSeek's templates lag behind its renderer, so only --chat-template overrules that.
        if encoder and self.template and (settings.chat_template or not encoder.overrules_template):
            encoder = None
        own_dialect = encoder.dialect if encoder else dialect_of_template(self.template or "")
        self.dialect = DIALECTS.get(settings.tool_call_parser or "", own_dialect)
        self.thinks = encoder is not None or "think>" in (self.template or "")
        self._has_tasks = encoder is not None
        self._writer: TemplatedPrompts | DeepSeekPrompts | None = encoder
        if encoder is None and self.template is not None:
            template = Template(self.template, special_tokens(tokenizer.config))
            self._writer = TemplatedPrompts(template, self.dialect)

    def in_namespace(self, tool: Tool, namespace: str, description: str) -> Tool:
        """The tool as this model knows one that belongs to a namespace."""
        return self._checked_writer().in_namespace(tool, namespace, description)

    def render(self, chat: Chat) -> str:
        writer = self._checked_writer()
        if not chat.messages:
            raise InvalidRequest("must not be empty", "messages")
        if not self._has_tasks and any(message.task for message in chat.messages):
            raise InvalidRequest("only DeepSeek's models take a message's `task`", "messages")
        _check_tools(chat)
        messages = [_with_object_arguments(message, self._limits) for message in chat.messages]
        return writer.render(replace(chat, messages=messages, tools=_shown(chat)), self._variables(chat))

    def _checked_writer(self) -> TemplatedPrompts | DeepSeekPrompts:
        if self._writer is None:
            raise InvalidRequest("this model has no chat template; start it with --chat-template", "messages")
        return self._writer

    def _variables(self, chat: Chat) -> dict[str, Any]:
        variables = dict(self._default_variables)
        if (effort := chat.reasoning_effort) is not None:
            variables |= dict.fromkeys(_SWITCHES, effort != "none") | {"reasoning_effort": effort}
        if chat.template_kwargs.get("reasoning_effort") == "none":
            variables |= dict.fromkeys(_SWITCHES, False)
        variables |= _with_both_switches(chat.template_kwargs)
        effort = variables.get("reasoning_effort")
        if isinstance(effort, str) and effort.isdecimal() and len(effort) <= 3:  # gRPC sends only text
            variables["reasoning_effort"] = int(effort)
        return variables


def _with_both_switches(variables: dict[str, Any]) -> dict[str, Any]:
    given = [variables[switch] for switch in _SWITCHES if variables.get(switch) is not None]
    return variables | dict.fromkeys(_SWITCHES, given[0]) if given else variables


def _check_tools(chat: Chat) -> None:
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        if not tool.name or not NAME.fullmatch(tool.name):
            raise InvalidRequest(
                "must not be empty or hold spaces, quotes or brackets", f"tools[{index}].name"
            )
        if tool.name in names:
            raise InvalidRequest(f"two tools are named {tool.name}", f"tools[{index}].name")
        names.add(tool.name)
    if isinstance(chat.tool_choice, NamedTool) and chat.tool_choice.name not in names:
        raise InvalidRequest("names a tool that is not among the tools", "tool_choice")
    if unknown := sorted((chat.allowed_tools or frozenset()) - names):
        raise InvalidRequest(f"allows {unknown[0][:200]}, which is not among the tools", "tool_choice")
    if chat.tool_choice == "required" and not (names if chat.allowed_tools is None else chat.allowed_tools):
        raise InvalidRequest("requires a call, but there are no tools", "tool_choice")


def _shown(chat: Chat) -> list[Tool]:
    """A deferred tool is listed after all if it must be called, or if no tool could find it."""
    loaded = {tool.name for message in chat.messages for tool in message.tools}
    can_search = any(not tool.deferred for tool in chat.tools)
    return [
        tool
        if tool.name in loaded or (can_search and chat.tool_choice != NamedTool(tool.name))
        else replace(tool, deferred=False)
        for tool in chat.tools
    ]


def _with_object_arguments(message: Message, limits: Limits) -> Message:
    if not message.tool_calls:
        return message
    calls = tuple(replace(call, arguments=_as_object(call.arguments, limits)) for call in message.tool_calls)
    return replace(message, tool_calls=calls)


def _as_object(arguments: str, limits: Limits) -> str:
    """Refusing a broken call in the history would end the conversation for good, so it is shown as it was."""
    arguments = arguments.strip()
    if arguments in ("", "null"):
        return "{}"
    try:
        bounded_json.decode(arguments.encode(), dict[str, Any], limits)
    except InvalidRequest:
        return to_json({"arguments": arguments})
    return arguments
