"""Reads one tool call, in any of the forms that dialects use."""

import re
from collections.abc import Callable
from typing import Any

from moeserve.frontend.chat.parsers import values
from moeserve.frontend.chat.parsers.dialects import CallEnvelope, Marked, Parameters, Pythonic, to_json
from moeserve.frontend.chat.parsers.scanner import Malformed, Reading, Scanner, Sink

NAME = re.compile(r'[^\s"<>`()\[\]{},\\]*')
KEY = re.compile(r'[^\n"<>]*')
_JSON_STRING_RUN = re.compile(r'[^"\\\x00-\x1f]*')
_JSON_SCALAR_RUN = re.compile(r"[-+.,:0-9eE \t\r\ntruefalsn]*")
_PYTHON_RUN = re.compile(r"""[^()"'\\]*""")


class CallReader:
    """Reports the name, with any id that the model gave, and the arguments as pieces of a JSON object."""

    def __init__(
        self,
        scanner: Scanner,
        schemas: dict[str, dict[str, Any]],
        json_parameters: frozenset[tuple[str, str]],
        on_name: Callable[[str, str | None], None],
        on_arguments: Sink,
    ) -> None:
        self._scanner = scanner
        self._schemas = schemas
        self._json_parameters = json_parameters
        self._on_name = on_name
        self._on_arguments = on_arguments

    def read(self, form: CallEnvelope | Marked | Pythonic) -> Reading[None]:
        """Read up to the end of the arguments."""
        if isinstance(form, CallEnvelope):
            return self._envelope()
        return self._marked(form) if isinstance(form, Marked) else self._pythonic()

    def _envelope(self) -> Reading[None]:
        scanner, seen = self._scanner, set()
        yield from scanner.expect("{")
        while True:
            key = yield from self._string()
            key = "arguments" if key == "parameters" else key
            if key in seen or key not in ("name", "arguments", "type", "id"):
                raise Malformed
            seen.add(key)
            yield from scanner.expect(":")
            if key == "arguments":
                yield from self._object()
            elif key == "name":
                self._on_name((yield from self._string()), None)
            else:
                yield from self._string()
            if not (yield from scanner.accept_phrase(",")):
                break
        yield from scanner.expect("}")
        if "name" not in seen:
            raise Malformed
        if "arguments" not in seen:
            self._on_arguments("{}")

    def _marked(self, form: Marked) -> Reading[None]:
        yield from self._scanner.expect(form.start)
        yield from self._scanner.skip_space()
        name, call_id = (yield from self._scanner.read(NAME)), None
        if form.numbered and ":" in name:
            name, call_id = name.rpartition(":")[0], f"functions.{name}"
        yield from self._scanner.expect(form.name_end)
        self._on_name(name, call_id)
        if form.parameters is None:
            yield from self._object()
        else:
            yield from self._parameters(form.parameters, name, form.end)

    def _string(self) -> Reading[str]:
        pieces: list[str] = []
        yield from self._scanner.skip_space()
        yield from self._json_string(pieces.append)
        return values.require_unicode(values.load("".join(pieces)))

    def _json_string(self, sink: Sink) -> Reading[None]:
        scanner = self._scanner
        if not (yield from scanner.accept('"')):
            raise Malformed
        sink('"')
        while True:
            yield from scanner.take_while(_JSON_STRING_RUN, sink)
            stop = yield from scanner.peek()
            if stop in ("\n", "\r", "\t"):  # models leave these unescaped in long texts
                sink(to_json(scanner.take(1))[1:-1])
                continue
            if stop not in ('"', "\\"):
                raise Malformed
            sink(scanner.take(1))
            if stop == '"':
                return
            yield from scanner.peek()
            sink(scanner.take(1))

    def _object(self) -> Reading[None]:
        """A JSON object, or a string that holds one."""
        scanner, pieces = self._scanner, []

        def keep(text: str) -> None:
            pieces.append(text)
            self._on_arguments(text)

        yield from scanner.skip_space()
        if (yield from scanner.peek()) == '"':
            keep((yield from self._string()))
        else:
            yield from self._brackets(keep)
        if not isinstance(values.load("".join(pieces)), dict):
            raise Malformed

    def _brackets(self, sink: Sink) -> Reading[None]:
        """Find where a JSON value ends. Markup is no JSON, so a broken value never swallows the next call."""
        scanner, depth = self._scanner, 0
        while True:
            character = yield from scanner.peek()
            if character == '"' and depth:
                yield from self._json_string(sink)
            elif character in ("{", "[") or (depth and character in ("]", "}")):
                sink(scanner.take(1))
                depth += 1 if character in "{[" else -1
                if not depth:
                    return
            else:
                raise Malformed
            yield from scanner.take_while(_JSON_SCALAR_RUN, sink)

    def _parameters(self, form: Parameters, name: str, call_end: str) -> Reading[None]:
        scanner, separator = self._scanner, ""
        self._on_arguments("{")
        while (yield from scanner.accept_phrase(form.start)):
            key = yield from scanner.read(KEY)
            self._on_arguments(f"{separator}{to_json(key)}: ")
            if (name, key) in self._json_parameters:
                yield from self._json_value(form)
            else:
                yield from self._value(form, values.parameter_types(self._schemas.get(name, {}), key))
            separator = ", "
        # Only the end tag tells that no parameter is missing.
        if not (yield from scanner.sees(call_end.split()[0])):
            raise Malformed
        self._on_arguments("}")

    def _json_value(self, form: Parameters) -> Reading[None]:
        """A grammar wrote it, so it is valid, and its strings may hold the end tag."""
        scanner = self._scanner
        yield from scanner.expect(form.json_key_end)
        yield from scanner.skip_space()
        first = yield from scanner.peek()
        if first == '"':
            yield from self._json_string(self._on_arguments)
        elif first in ("[", "{"):
            yield from self._brackets(self._on_arguments)
        else:
            self._on_arguments((yield from scanner.read(_JSON_SCALAR_RUN)).strip())
        yield from scanner.expect(form.end)

    def _value(self, form: Parameters, types: set[str]) -> Reading[None]:
        scanner = self._scanner
        if (yield from scanner.accept(form.text_key_end)):
            types = types if form.text_key_end == form.json_key_end else {"string"}
        elif (yield from scanner.accept(form.json_key_end)):
            types = set()
        else:
            raise Malformed
        yield from scanner.accept(form.padding)

        ends = (form.padding + form.end, form.end)
        if types == {"string"}:
            self._on_arguments('"')
            end = yield from scanner.take_until(ends, lambda text: self._on_arguments(to_json(text)[1:-1]))
            rest = '"'
        else:
            pieces: list[str] = []
            end = yield from scanner.take_until(ends, pieces.append)
            rest = values.typed_json("".join(pieces), types)
        if end is None:
            raise Malformed
        scanner.take(len(end))
        self._on_arguments(rest)

    def _pythonic(self) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.skip_space()
        name = yield from scanner.read(NAME)
        if not (yield from scanner.sees("(")):
            raise Malformed
        self._on_name(name, None)
        pieces: list[str] = []
        depth, quote = 0, ""
        while character := (yield from scanner.peek()):
            pieces.append(scanner.take(1))
            if character == "\\":
                yield from scanner.peek()
                pieces.append(scanner.take(1))
            elif character in "\"'":
                quote = "" if quote == character else quote or character
            elif not quote:
                depth += 1 if character == "(" else -1
                if not depth:
                    self._on_arguments(values.python_arguments("".join(pieces)))
                    return
            yield from scanner.take_while(_PYTHON_RUN, pieces.append)
        raise Malformed
