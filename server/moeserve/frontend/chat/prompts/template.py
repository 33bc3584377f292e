"""A checkpoint's Jinja chat template, run in a sandbox the way transformers runs it."""

import json
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moeserve.errors import StartupError
from moeserve.frontend.errors import InvalidRequest

# What a template may spend on a chat: a floor, and so much for each byte. Real ones take far less.
_CHARACTERS, _CHARACTERS_PER_BYTE = 2**20, 8
_SECONDS, _SECONDS_PER_BYTE = 5.0, 1e-6
_LOOKUPS_BETWEEN_CLOCKS = 64


class _Budget:
    """Templates indent nested values and loop within loops, so their cost can far outgrow their input."""

    def __init__(self, input_bytes: int) -> None:
        self._characters = _CHARACTERS + _CHARACTERS_PER_BYTE * input_bytes
        self._deadline = time.thread_time() + _SECONDS + _SECONDS_PER_BYTE * input_bytes
        self._lookups = 0

    def write(self, characters: int) -> None:
        self._characters -= characters
        if self._characters < 0:
            raise InvalidRequest(
                f"the chat template would make them and the tools over {_CHARACTERS_PER_BYTE} times as long; "
                "nest their values less deeply",
                "messages",
            )

    def look_up(self) -> None:
        self._lookups += 1
        if self._lookups % _LOOKUPS_BETWEEN_CLOCKS == 0 and time.thread_time() > self._deadline:
            raise InvalidRequest("the chat template takes too long over them; send fewer", "messages")


_budget: ContextVar[_Budget] = ContextVar("budget")  # of the rendering that this thread is in


class _Sandbox(ImmutableSandboxedEnvironment):
    """Any loop that does work looks something up, so that is where the clock is read."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        _budget.get().look_up()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget.get().look_up()
        return super().getitem(obj, argument)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    if indent:
        _pay_for_indentation(value, len(indent) if isinstance(indent, str) else indent)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _pay_for_indentation(value: Any, width: int) -> None:
    """A level at a time, before any of it is written."""
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        _budget.get().write(width * depth * sum(len(container) + 1 for container in level))
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        if not source.strip():
            raise StartupError("The chat template is empty; give one with --chat-template.")
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template is not valid Jinja at line {error.lineno}: {error}"
            ) from error

    def render(self, variables: Mapping[str, Any], input_bytes: int) -> str:
        _budget.set(budget := _Budget(input_bytes))
        pieces = []
        try:
            for piece in self._template.generate(variables):
                budget.write(len(piece))
                pieces.append(piece)
        except InvalidRequest:
            raise
        except Exception as error:  # a template fails in any way that Python can on values it did not expect
            raise InvalidRequest(f"the chat template refused them: {error}", "messages") from error
        return "".join(pieces)
