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
from moeserve.frontend.chat.prompts.efforts import EFFORTS, nearest_effort
from moeserve.frontend.chat.prompts.instructions import INSTRUCTING, with_one_system
from moeserve.frontend.chat.prompts.template import Template
from moeserve.frontend.chat.prompts.tool_text import (
    describe_tools,
    function_of,
    joined_name,
    with_loaded_tools,
    with_prefix,
)
from moeserve.frontend.errors import InvalidRequest

_PROBE = "probe_5e1f"
_THINKING: dict[str, Any] = {"enable_thinking": True, "thinking": True}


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
        late = self._probe(
            [Message("user", "early"), Message("assistant", "hi"), Message("system", _PROBE), user]
        )
        self._shows_late_system = _PROBE in late
        self._keeps_system_in_place = _PROBE in late.partition("early")[2]
        self._efforts = [
            effort for effort in EFFORTS if self._probe([user], reasoning_effort=effort, **_THINKING)
        ]

    def in_namespace(self, tool: Tool, namespace: str, description: str) -> Tool:
        return with_prefix(tool, joined_name(namespace, tool.name), description)

    def render(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        tools = [tool for tool in chat.tools if not tool.deferred]
        if tools:
            messages = [with_loaded_tools(message) for message in chat.messages]
        else:  # only the template's own list tells the model how to call
            tools, messages = chat.tools, chat.messages
        messages = self._with_known_roles([_with_failure_marked(message) for message in messages])
        if self._dialect.numbers_calls:
            messages = _with_numbered_calls(messages)
        if tools and not self._shows_tools:
            messages = _with_system_text(messages, describe_tools(self._dialect, tools))
        if not self._shows_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        if not self._shows_results:
            messages = _with_results_as_text(messages)
        variables = self._with_known_effort(variables) | {"add_generation_prompt": False}
        if not chat.continue_final_message:
            variables["add_generation_prompt"] = chat.add_generation_prompt
            return self._render(messages, tools, variables, chat.size())

        # The template closes the last message, so mark where its text ends and cut there.
        mark, last = secrets.token_hex(16), messages[-1]
        if last.reasoning and not last.content:
            last = replace(last, reasoning=f"{last.reasoning}{mark} ")
        else:
            last = replace(last, content=f"{last.content}{mark} ")
        whole = self._render([*messages[:-1], last], tools, variables, chat.size())
        prompt, found, rest = whole.rpartition(mark)
        if not found:
            raise InvalidRequest("the chat template leaves out the last message", "continue_final_message")
        return prompt if rest.startswith(" ") else prompt.rstrip()

    def _with_known_roles(self, messages: list[Message]) -> list[Message]:
        """Some templates move system messages to the top, so each reminder would change the prefix."""
        if self._keeps_system_in_place:
            return [replace(m, role="system") if m.role in INSTRUCTING else m for m in messages]
        return with_one_system(messages, spared="system" if self._shows_late_system else None)

    def _with_known_effort(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        known = dict(variables)
        effort = known.get("reasoning_effort")
        if effort in EFFORTS and effort not in self._efforts:
            del known["reasoning_effort"]
            if effort != "none" and (nearest := nearest_effort(effort, self._efforts)):
                known["reasoning_effort"] = nearest
        return known

    def _probe(self, messages: list[Message], tools: Sequence[Tool] = (), **variables: Any) -> str:
        try:
            return self._render(messages, tools, {"add_generation_prompt": False, **variables}, 0)
        except InvalidRequest:
            return ""

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any], input_bytes: int
    ) -> str:
        functions = [{"type": "function", "function": function_of(tool)} for tool in tools]
        given = {
            "documents": None,
            **variables,
            "messages": [self._message(message) for message in messages],
            "tools": self._dialect.ordered(functions) or None,
        }
        return self._template.render(given, input_bytes)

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


def _with_failure_marked(message: Message) -> Message:
    return replace(message, content=f"[The call failed.]\n{message.content}") if message.failed else message


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    leading = [message.content for message in itertools.takewhile(lambda m: m.role == "system", messages)]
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
