"""Prompts from a Jinja template. What the template cannot show, such as tools, we write into the messages."""

import itertools
import json
import secrets
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Chat, Message, Tool, ToolCall
from moeserve.frontend.chat.parsers.dialects import Dialect, write_calls
from moeserve.frontend.chat.prompts.template import Template
from moeserve.frontend.chat.prompts.tool_text import describe_tools, function_of
from moeserve.frontend.errors import InvalidRequest

_PROBE = "probe_5e1f"


class TemplatedPrompts:
    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template = template
        self._dialect = dialect

        # Templates do not declare what they handle, so ask them.
        user = Message("user", "hi")
        call = Message("assistant", tool_calls=(ToolCall("id", "f", json.dumps({"x": _PROBE})),))
        self._parses_arguments = True
        with_object = self._probe([user, call])
        # One that wants the arguments as text fails on an object, or prints it as Python would.
        self._parses_arguments = _PROBE in with_object and f"{{'x': '{_PROBE}'}}" not in with_object
        self._shows_calls = _PROBE in self._probe([user, call])
        self._shows_tools = _PROBE in self._probe(
            [user], [Tool(_PROBE, "", {"type": "object", "properties": {}})]
        )
        quiet_call = Message("assistant", tool_calls=(ToolCall("id", "f", "{}"),))
        self._shows_results = _PROBE in self._probe(
            [user, quiet_call, Message("tool", _PROBE, tool_call_id="id")]
        )
        self._shows_late_system = _PROBE in self._probe(
            [user, Message("assistant", "hi"), Message("system", _PROBE), user]
        )

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        messages = chat.messages if self._shows_late_system else _with_one_system(chat.messages)
        if self._dialect.numbers_calls:
            messages = _with_numbered_calls(messages)
        if chat.tools and not self._shows_tools:
            messages = _with_system_text(messages, describe_tools(self._dialect, chat.tools))
        if not self._shows_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        if not self._shows_results:
            messages = _with_results_as_text(messages)
        if not chat.continue_final_message:
            return self._render(messages, chat.tools, variables, chat.add_generation_prompt)

        # The template closes the last message, so mark where its text ends and cut there.
        mark = secrets.token_hex(16)
        last = replace(messages[-1], content=f"{messages[-1].content}{mark} ")
        prompt, found, rest = self._render([*messages[:-1], last], chat.tools, variables, False).rpartition(
            mark
        )
        if not found:
            raise InvalidRequest("the chat template leaves out the last message", "continue_final_message")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _probe(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._render(messages, tools, {}, False)
        except InvalidRequest:
            return ""

    def _render(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        generation_prompt: bool,
    ) -> str:
        functions = [{"type": "function", "function": function_of(tool)} for tool in tools]
        return self._template.render(
            {
                "documents": None,
                **variables,
                "messages": [self._message(message) for message in messages],
                "tools": self._dialect.ordered(functions) or None,
                "add_generation_prompt": generation_prompt,
            }
        )

    def _message(self, message: Message) -> dict[str, Any]:
        """Templates test whether a key is there, so an empty field is left out."""
        fields = {
            "role": message.role,
            "content": message.content,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), message.reasoning),
            "tool_calls": [self._call(call) for call in message.tool_calls] or None,
            "tool_call_id": message.tool_call_id,
            "name": message.name,
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments = json.loads(call.arguments) if self._parses_arguments else call.arguments
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}

    def _with_calls_as_text(self, message: Message) -> Message:
        if not message.tool_calls:
            return message
        text = message.content and message.content + self._dialect.text_gap
        return replace(message, content=text + write_calls(self._dialect, message.tool_calls), tool_calls=())


def _leading_system(messages: list[Message]) -> list[str]:
    return [message.content for message in itertools.takewhile(lambda m: m.role == "system", messages)]


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Later system messages stay in place, as the user's, so that the prompt's start does not change."""
    leading = _leading_system(messages)
    rest = [replace(m, role="user") if m.role == "system" else m for m in messages[len(leading) :]]
    return [Message("system", "\n\n".join(leading)), *rest] if leading else rest


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    leading = _leading_system(messages)
    return [Message("system", "\n\n".join([*leading, text])), *messages[len(leading) :]]


def _with_numbered_calls(messages: list[Message]) -> list[Message]:
    """Kimi's templates name a call's function only in its id, so ids of any other form are replaced."""
    numbers = itertools.count()
    rewritten: list[Message] = []
    unanswered: dict[str, deque[str]] = {}  # by the client's id, which several calls may share
    for message in messages:
        if message.tool_calls:
            calls = tuple(_numbered(call, next(numbers)) for call in message.tool_calls)
            unanswered = defaultdict(deque)
            for given, call in zip(message.tool_calls, calls, strict=True):
                unanswered[given.id].append(call.id)
            rewritten.append(replace(message, tool_calls=calls))
        elif message.role == "tool" and (ids := unanswered.get(message.tool_call_id or "")):
            rewritten.append(replace(message, tool_call_id=ids.popleft()))
        else:
            rewritten.append(message)
    return rewritten


def _numbered(call: ToolCall, number: int) -> ToolCall:
    start, _, end = call.id.rpartition(":")
    own = f"functions.{call.name}"
    return call if start == own and end.isdecimal() else replace(call, id=f"{own}:{number}")


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    rewritten: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            rewritten.append(Message("user", "\n".join(results)))
        else:
            rewritten += run
    return rewritten
