"""Reads one whole tool call, in any of the forms that dialects use."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from moeserve.frontend.chat.parsers import literals
from moeserve.frontend.chat.parsers.arguments import WRAPPERS, Argument, Signature, join_members
from moeserve.frontend.chat.parsers.dialects import (
    FENCE,
    NUMBERED_PREFIX,
    CallBlock,
    CallEnvelope,
    Marked,
    Parameters,
    to_json,
)
from moeserve.frontend.chat.parsers.parameters import KEY, read_body, split_body
from moeserve.frontend.chat.parsers.scanner import Malformed, Reading, Scanner

NAME = re.compile(r'[^\s"<>`()\[\]{},\\]*')

_ENVELOPE_KEYS = ("name", "type", "id", "function", *WRAPPERS)
_WORD = re.compile(r"\w*")
_SCALARS = re.compile(r"[-+.,:=\w\s]*")
_STRING_RUNS = {'"': re.compile(r'[^"\\]*'), "'": re.compile(r"[^'\\]*")}
_SPARE_BRACES = re.compile(r"[\s}]*")  # models often close a call once too often


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str | None = None  # if the model gave one


class CallReader:
    """Raises Malformed unless the call is whole and its meaning is plain.

    `text_parameters` has the tools whose calls a grammar holds to their schemas. Those are read exactly as it
    wrote them: the listed parameters bare, and the others as JSON.
    """

    def __init__(
        self,
        scanner: Scanner,
        schemas: Mapping[str, dict[str, Any]],
        text_parameters: Mapping[str, frozenset[str]],
    ) -> None:
        self._scanner = scanner
        self._schemas = schemas
        self._text_parameters = text_parameters
        self._signatures: dict[str, Signature] = {}

    def read(self, block: CallBlock) -> Reading[ParsedCall]:
        yield from self._scanner.skip_space()
        if isinstance(block.call, CallEnvelope):
            call = yield from self._envelope(block)
        elif isinstance(block.call, Marked):
            call = yield from self._marked(block, block.call)
        else:
            call = yield from self._pythonic(block)
        if not call.name or not NAME.fullmatch(call.name):
            raise Malformed
        return call

    def _signature(self, name: str) -> Signature:
        if name not in self._signatures:
            self._signatures[name] = Signature(self._schemas.get(name, {}))
        return self._signatures[name]

    def _json_call(self, name: str, arguments: str, call_id: str | None = None) -> ParsedCall:
        if name not in self._text_parameters:
            arguments = self._signature(name).conform_object("{}" if arguments == "null" else arguments)
        return ParsedCall(name, arguments, call_id)

    def _envelope(self, block: CallBlock) -> Reading[ParsedCall]:
        scanner = self._scanner
        # Other JSON is given back at its first key, so that it streams.
        head = scanner.take((yield from scanner.peek()) == "{") + (yield from scanner.skip_space())
        head += scanner.take((yield from scanner.peek()) in _STRING_RUNS)
        key = yield from scanner.read(_WORD)
        if key not in _ENVELOPE_KEYS:
            raise Malformed
        scanner.unread(head + key)
        members = literals.members(literals.as_json((yield from self._brackets(block.closer.strip()))))
        yield from self._check_nothing_trails()

        if "name" not in members:
            members = literals.members(members.get("function", ""))
        if not isinstance(name := literals.load(members.pop("name", "")), str):
            raise Malformed
        if name not in self._schemas and name.removeprefix(NUMBERED_PREFIX) in self._schemas:
            name = name.removeprefix(NUMBERED_PREFIX)
        declared = self._signature(name).keys
        wrappers = [
            key for key in members if key in WRAPPERS[:2] or (key in WRAPPERS and key not in declared)
        ]
        others = members.keys() - {*wrappers, "type", "id"}
        if len(wrappers) == 1 and not others:
            return self._json_call(name, members[wrappers[0]])
        if wrappers or not others <= declared:
            raise Malformed
        return self._json_call(name, join_members({key: members[key] for key in members if key in declared}))

    def _marked(self, block: CallBlock, form: Marked) -> Reading[ParsedCall]:
        scanner = self._scanner
        yield from scanner.expect(form.start)
        yield from scanner.skip_space()
        name, call_id = (yield from scanner.read(NAME)), None
        if form.numbered:
            name = name.removeprefix(NUMBERED_PREFIX)
            if ":" in name:
                name, call_id = name.rpartition(":")[0], NUMBERED_PREFIX + name
        if form.parameters is None:
            yield from scanner.accept_phrase(form.name_end)
            arguments = yield from self._json_arguments(form)
            call = self._json_call(name, arguments, call_id)
            yield from scanner.accept_phrase(FENCE)
        else:
            yield from scanner.expect(form.name_end)
            if name in self._text_parameters:
                call = yield from self._enforced_parameters(name, form, form.parameters, block)
            else:
                call = yield from self._parameters(name, form, form.parameters, block)
        yield from scanner.accept_phrase(form.end.replace(FENCE, ""))
        return call

    def _json_arguments(self, form: Marked) -> Reading[str]:
        scanner = self._scanner
        yield from scanner.skip_space()
        if (yield from scanner.sees(form.end.strip())):
            return "{}"
        is_string = (yield from scanner.peek()) == '"'
        text = yield from (self._string() if is_string else self._brackets())
        yield from self._check_nothing_trails()
        return literals.as_json(text)

    def _parameters(self, name: str, call: Marked, form: Parameters, block: CallBlock) -> Reading[ParsedCall]:
        scanner, signature = self._scanner, self._signature(name)
        yield from scanner.skip_space()
        if (first := (yield from scanner.peek())) == "{":  # JSON in place of the tags
            arguments = literals.as_json((yield from self._brackets()))
            yield from self._check_nothing_trails()
            return self._json_call(name, arguments)
        if first not in ("<", ""):
            raise Malformed
        body, has_end = yield from read_body(scanner, block, call, form)
        parameters = split_body(body, block, form, signature.keys)
        # With no end tag, only the schema can tell that the model did not stop half-way.
        is_whole = body.rstrip().endswith(form.end) and signature.is_satisfied_by(parameters)
        if not has_end and not (is_whole and name in self._schemas):
            raise Malformed
        return ParsedCall(name, signature.conform(parameters))

    def _enforced_parameters(
        self, name: str, call: Marked, form: Parameters, block: CallBlock
    ) -> Reading[ParsedCall]:
        scanner = self._scanner
        arguments: dict[str, Argument] = {}
        while (yield from scanner.accept_phrase(form.start)):
            key = yield from scanner.read(KEY)
            if key in self._text_parameters[name]:
                arguments[key] = yield from self._bare_value(form)
            else:
                yield from scanner.expect(form.json_key_end)
                arguments[key] = Argument((yield from self._json_value()), True)
            yield from scanner.expect(form.end)
        yield from scanner.skip_space()
        if not (yield from scanner.sees(call.end.strip() or block.closer.strip())):
            raise Malformed
        return ParsedCall(name, self._signature(name).conform(arguments))

    def _bare_value(self, form: Parameters) -> Reading[Argument]:
        scanner = self._scanner
        is_text = yield from scanner.accept(form.text_key_end)
        if not is_text:
            yield from scanner.expect(form.json_key_end)
        pieces: list[str] = []
        yield from scanner.take_until((form.end,), pieces.append)
        text = "".join(pieces).removeprefix(form.padding).removesuffix(form.padding)
        is_string = is_text and form.text_key_end != form.json_key_end
        return Argument(to_json(text) if is_string else text, is_string)

    def _json_value(self) -> Reading[str]:
        yield from self._scanner.skip_space()
        first = yield from self._scanner.peek()
        if first in ("[", "{"):
            return literals.as_json((yield from self._brackets()))
        return literals.as_json((yield from self._string() if first == '"' else self._scanner.read(_SCALARS)))

    def _pythonic(self, block: CallBlock) -> Reading[ParsedCall]:
        name = yield from self._scanner.read(NAME)
        if not (yield from self._scanner.sees("(")) or not (block.opener or name in self._schemas):
            raise Malformed
        keywords = (yield from self._brackets())[1:-1]
        return self._json_call(name, literals.as_json(f"{{{keywords}}}"))

    def _string(self) -> Reading[str]:
        scanner = self._scanner
        pieces = [quote := scanner.take(1)]
        while True:
            yield from scanner.take_while(_STRING_RUNS[quote], pieces.append)
            if not (stop := scanner.take(1)):
                raise Malformed
            pieces.append(stop)
            if stop == quote:
                return "".join(pieces)
            yield from scanner.peek()
            pieces.append(scanner.take(1))

    def _brackets(self, closer: str = "") -> Reading[str]:
        """Up to the matching bracket. It stops at markup, so a broken value does not swallow the next call.

        `closer` may stand in for the last brace, if the value before it is a whole object.
        """
        scanner, depth = self._scanner, 0
        pieces: list[str] = []
        while True:
            character = yield from scanner.peek()
            if depth and character in _STRING_RUNS:
                pieces.append((yield from self._string()))
            elif character in ("{", "[", "(") or (depth and character in (")", "]", "}")):
                pieces.append(scanner.take(1))
                depth += 1 if character in "{[(" else -1
                if not depth:
                    return "".join(pieces)
            else:
                text = "".join(pieces).rstrip()
                if depth == 1 and text.endswith("}") and closer and (yield from scanner.sees(closer)):
                    return text + "}"
                raise Malformed
            yield from scanner.take_while(_SCALARS, pieces.append)

    def _check_nothing_trails(self) -> Reading[None]:
        """A stray quote or brace can close the JSON early, and leave a valid call with half its arguments."""
        scanner = self._scanner
        gap = yield from scanner.read(_SPARE_BRACES)
        following = yield from scanner.peek()
        if following == ",":
            taken = scanner.take(1) + (yield from scanner.skip_space())
            is_sound = (yield from scanner.peek()) in ("{", "]", "")
            scanner.unread(taken)
        else:
            is_sound = following in ("", "<", "]", "{", "`") or ("\n" in gap and following.isalpha())
        if not is_sound:
            raise Malformed
        scanner.unread(gap.rpartition("}")[2])
