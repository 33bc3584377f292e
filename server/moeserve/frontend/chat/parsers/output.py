"""The one parser of replies: reasoning, then text and tool calls in any dialect."""

import re
import secrets
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from moeserve.frontend.chat.conversation import ArgumentsDelta, CallStart, Delta, ReasoningDelta, TextDelta
from moeserve.frontend.chat.parsers.calls import CallReader
from moeserve.frontend.chat.parsers.dialects import THINK_END, THINK_START, Block, Dialect, Marked
from moeserve.frontend.chat.parsers.scanner import Malformed, Reading, Scanner

# "open": the prompt opened a thought. "possible": the reply may open one.
Thought = Literal["open", "possible", "none"]

# What has been streamed cannot be taken back, so a call that might prove malformed is held until it is
# whole or its arguments pass this many characters.
HELD_ARGUMENTS = 128

_NEWLINES = re.compile(r"\n*")
_SPARE_BRACES = re.compile(r"[\s}]*")  # models often close a call once too often


class ReplyShape(Struct, frozen=True, kw_only=True):
    thought: Thought = "none"
    dialect: Dialect | None = None  # None where no call is expected
    schemas: dict[str, dict[str, Any]] = {}  # of the arguments, by tool
    parallel_calls: bool = True
    enforced: bool = False  # by a grammar, so calls need not be held
    json_parameters: frozenset[tuple[str, str]] = frozenset()  # (tool, key): the grammar makes them JSON


class _Prose:
    """Passes text on, but holds white space at its end, which is dropped if markup comes next."""

    def __init__(self, emit: Callable[[str], None], space: str) -> None:
        self._emit = emit
        self._space = space
        self._held: list[str] = []

    def add(self, text: str) -> None:
        body = text.rstrip(self._space)
        if body:
            self._emit(self.take_held() + body)
        self._held.append(text[len(body) :])

    def take_held(self) -> str:
        held = "".join(self._held)
        self._held.clear()
        return held


class _Call:
    def __init__(self) -> None:
        self.name: str | None = None
        self.id: str | None = None
        self.held: list[str] = []
        self.length = 0
        self.index: int | None = None  # set once the caller has been told of it


class OutputParser:
    """Feed it one reply. The deltas join to the same thing however the reply is cut."""

    def __init__(self, shape: ReplyShape) -> None:
        self.in_reasoning = shape.thought == "open"
        self.num_calls = 0
        self._shape = shape
        self._blocks = shape.dialect.blocks if shape.dialect else ()
        self._openers = tuple(dict.fromkeys(block.opener for block in self._blocks if block.opener))
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        self._text = _Prose(lambda text: self._deltas.append(TextDelta(text)), " \n" if self._blocks else "")
        self._call = _Call()
        self._plain = shape.thought == "none" and shape.dialect is None
        self._reading = self._read_reply()

    def feed(self, text: str) -> list[Delta]:
        if self._plain:
            return [TextDelta(text)] if text else []
        self._scanner.append(text)
        return self._resume()

    def finish(self) -> list[Delta]:
        self._scanner.ended = True
        return self._resume()

    def _resume(self) -> list[Delta]:
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_reply(self) -> Reading[None]:
        scanner = self._scanner
        if self._shape.thought == "possible":
            space = yield from scanner.skip_space()
            self.in_reasoning = yield from scanner.accept(THINK_START)
            self._text.add("" if self.in_reasoning else space)
        if self.in_reasoning:
            yield from self._read_thought()
        if unmarked := {block.first_character for block in self._blocks if not block.opener}:
            self._text.add((yield from scanner.skip_space()))
            if (yield from scanner.peek()) in unmarked:
                yield from self._try_block("")
        while opener := (yield from scanner.take_until(self._openers, self._text.add)):
            yield from self._try_block(opener)
        if space := self._text.take_held():
            self._deltas.append(TextDelta(space))

    def _read_thought(self) -> Reading[None]:
        scanner, dialect = self._scanner, self._shape.dialect
        thought = _Prose(lambda text: self._deltas.append(ReasoningDelta(text)), "\n")
        ends = (THINK_END, *self._openers) if dialect and dialect.ends_reasoning else (THINK_END,)
        yield from scanner.read(_NEWLINES)
        if (yield from scanner.accept(THINK_START)):  # some models repeat the one that the prompt ends with
            yield from scanner.read(_NEWLINES)
        if (yield from scanner.take_until(ends, thought.add)):
            self.in_reasoning = False
            yield from scanner.accept(THINK_END)
            yield from scanner.read(_NEWLINES)

    def _try_block(self, opener: str) -> Reading[None]:
        """Whatever does not prove to be a call comes back as text."""
        scanner = self._scanner
        scanner.record(self._text.take_held())
        scanner.take(len(opener))
        yield from scanner.skip_space()
        first = yield from scanner.peek()
        blocks = [block for block in self._blocks if block.opener == opener]
        block = next((block for block in blocks if block.first_character == first), blocks[0])
        try:
            yield from self._read_block(block)
            scanner.stop_recording()
            yield from scanner.skip_space()
        except Malformed:
            taken, call = scanner.stop_recording(), self._call
            self._call = _Call()
            # A streamed call that is only cut short is not repeated.
            if call.index is None or (yield from scanner.peek()):
                self._text.add(taken)

    def _read_block(self, block: Block) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.expect(block.lead)
        while True:
            yield from self._read_call(block)
            yield from scanner.read(_SPARE_BRACES)
            if not (yield from scanner.peek()):  # a stop string or the token limit cut the closing markup
                return
            if isinstance(block.call, Marked):
                yield from scanner.expect(block.call.end)
                scanner.record()
            if (yield from scanner.accept_phrase(block.closer)) or not (yield from scanner.peek()):
                return
            if not block.closer and not (yield from scanner.sees("{")):
                return
            yield from scanner.expect(block.separator)

    def _read_call(self, block: Block) -> Reading[None]:
        call = self._call

        def on_name(name: str, call_id: str | None) -> None:
            if not name or (not block.opener and name not in self._shape.schemas):
                raise Malformed
            call.name, call.id = name, call_id
            on_arguments("")

        def on_arguments(text: str) -> None:
            call.held.append(text)
            call.length += len(text)
            if call.name is not None and (self._shape.enforced or call.length > HELD_ARGUMENTS):
                self._release(call)

        reader = CallReader(
            self._scanner, self._shape.schemas, self._shape.json_parameters, on_name, on_arguments
        )
        yield from reader.read(block.call)
        self._release(call)
        self._call = _Call()
        self._scanner.record()

    def _release(self, call: _Call) -> None:
        assert call.name is not None
        if call.index is None and (self._shape.parallel_calls or not self.num_calls):
            call.index = self.num_calls
            self.num_calls += 1
            self._deltas.append(CallStart(call.index, call.id or f"call_{secrets.token_hex(12)}", call.name))
        arguments = "".join(call.held)
        call.held.clear()
        if arguments and call.index is not None:
            self._deltas.append(ArgumentsDelta(call.index, arguments))
