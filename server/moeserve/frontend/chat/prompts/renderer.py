"""From a chat to its prompt, by the checkpoint's template or by DeepSeek's rules."""

from typing import Any

from msgspec.structs import replace

from moeserve.config.api import ChatSettings, Limits
from moeserve.frontend.chat.conversation import Chat, Message, NamedTool
from moeserve.frontend.chat.parsers.calls import NAME
from moeserve.frontend.chat.parsers.dialects import DIALECTS, dialect_of_template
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

        encoder = ENCODERS.get(model_type.removesuffix("_text")) if self.template is None else None
        own_dialect = encoder.dialect if encoder else dialect_of_template(self.template or "")
        self.dialect = DIALECTS.get(settings.tool_call_parser or "", own_dialect)
        self.thinks = encoder is not None or "think>" in (self.template or "")
        self._prompts: TemplatedPrompts | DeepSeekPrompts | None = encoder() if encoder else None
        if self.template is not None:
            self._prompts = TemplatedPrompts(
                Template(self.template, special_tokens(tokenizer.config)), self.dialect
            )

    def render(self, chat: Chat) -> str:
        if self._prompts is None:
            raise InvalidRequest("this model has no chat template; start it with --chat-template", "messages")
        if not chat.messages:
            raise InvalidRequest("must not be empty", "messages")
        _check_tools(chat)
        messages = [_with_checked_calls(message, i, self._limits) for i, message in enumerate(chat.messages)]
        variables = dict(self._default_variables)
        if (effort := chat.reasoning_effort) is not None:
            variables |= dict.fromkeys(_SWITCHES, effort != "none") | {"reasoning_effort": effort}
        variables |= _with_both_switches(chat.template_kwargs)
        return self._prompts.render(replace(chat, messages=messages), variables)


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
    if chat.tool_choice == "required" and not names:
        raise InvalidRequest("requires a call, but there are no tools", "tool_choice")


def _with_checked_calls(message: Message, index: int, limits: Limits) -> Message:
    if not message.tool_calls:
        return message
    calls = tuple(replace(call, arguments=_as_object(call.arguments.strip())) for call in message.tool_calls)
    for number, call in enumerate(calls):
        field = f"messages[{index}].tool_calls[{number}].arguments"
        bounded_json.decode(call.arguments.encode(), dict[str, Any], limits, field)
    return replace(message, tool_calls=calls)


def _as_object(arguments: str) -> str:
    """Clients have three ways to say that a call had no arguments."""
    return "{}" if arguments in ("", "null") else arguments
