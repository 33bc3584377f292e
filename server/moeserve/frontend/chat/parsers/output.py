"""The one parser of replies: reasoning, then text and tool calls in any dialect.

What has been streamed cannot be taken back, and clients repair partial JSON. So a call is held until it is
whole, and whatever does not prove to be one comes back as text.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from moeserve.frontend.chat.conversation import ArgumentsDelta, CallStart, Delta, ReasoningDelta, TextDelta
from moeserve.frontend.chat.parsers.calls import CallReader, ParsedCall
from moeserve.frontend.chat.parsers.dialects import THINK_END, THINK_START, CallBlock, Dialect
from moeserve.frontend.chat.parsers.scanner import Malformed, Reading, Scanner

# "open": the prompt opened a thought. "possible": the reply may open one.
Thought = Literal["open", "possible", "none"]

_NEWLINES = re.compile(r"\n*")


class ReplyShape(Struct, frozen=True, kw_only=True):
    thought: Thought = "none"
    dialect: Dialect | None = None  # None where no call is expected
    schemas: dict[str, dict[str, Any]] = {}  # of the arguments, by the tools that may be called
    parallel_calls: bool = True
    enforced: bool = False  # a grammar guards the calls, so none is looked for where it does not reach
    calls_alone: bool = False  # the grammar allows no call after text, so markup in the text is only text
    text_parameters: dict[str, frozenset[str]] = {}  # see CallReader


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


class OutputParser:
    """Feed it one reply. The deltas join to the same thing however the reply is cut."""

    def __init__(self, shape: ReplyShape) -> None:
        self.in_reasoning = shape.thought == "open"
        self.num_calls = 0
        self._shape = shape
        self._blocks = shape.dialect.blocks if shape.dialect else ()
        self._openers = tuple(dict.fromkeys(block.opener for block in self._blocks if block.opener))
        # A call is also known by its own start, since models leave out the opener of its block.
        recovers = self._blocks and not shape.enforced and self._blocks[0].closer
        self._triggers = (*self._openers, *filter(None, [self._blocks[0].call_start] if recovers else []))
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        self._reader = CallReader(self._scanner, shape.schemas, shape.text_parameters)
        self._text = _Prose(lambda text: self._deltas.append(TextDelta(text)), " \n" if self._blocks else "")
        self._plain = shape.thought == "none" and shape.dialect is None
        self._reading = self._read_reply()

    def feed(self, text: str) -> list[Delta]:
        if self._plain:
            return [TextDelta(text)] if text else []
        self._scanner.append(text)
        return self._resume()

    def finish(self, truncated: bool = False) -> list[Delta]:
        """`truncated`: the model had more to say, so a missing end tag is not forgiven."""
        self._scanner.ended, self._scanner.truncated = True, truncated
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
        triggers, opener = self._triggers, self._blocks[0].opener if self._blocks else ""
        if self._shape.calls_alone and not (opener and (yield from scanner.sees(opener))):
            triggers = ()
        while trigger := (yield from scanner.take_until(triggers, self._text.add)):
            yield from self._try_block(trigger)
        if space := self._text.take_held():
            self._deltas.append(TextDelta(space))

    def _read_thought(self) -> Reading[None]:
        scanner = self._scanner
        thought = _Prose(lambda text: self._deltas.append(ReasoningDelta(text)), "\n")
        openers = () if self._shape.enforced else self._openers
        yield from scanner.read(_NEWLINES)
        if (yield from scanner.accept(THINK_START)):  # some models repeat the one that the prompt ends with
            yield from scanner.read(_NEWLINES)
        while (marker := (yield from scanner.take_until((THINK_END, *openers), thought.add))) in openers:
            scanner.record()
            calls = yield from self._final_calls(marker)
            taken = scanner.stop_recording()
            if calls:
                for call in calls:
                    self._emit(call)
                return
            draft, end, answer = taken.partition(THINK_END)
            thought.add(draft)
            scanner.unread(end + answer)
        if (yield from scanner.accept(THINK_END)):
            self.in_reasoning = False
            yield from scanner.read(_NEWLINES)

    def _final_calls(self, opener: str) -> Reading[list[ParsedCall]]:
        """Calls in a thought are meant only if the reply ends with them. Any others are drafts."""
        scanner = self._scanner
        calls: list[ParsedCall] = []
        try:
            while (yield from scanner.sees(opener)):
                yield from self._read_block(opener, calls.append)
                yield from scanner.skip_space()
        except Malformed:
            return []
        yield from scanner.accept(THINK_END)
        yield from scanner.skip_space()
        is_final = not (yield from scanner.peek()) and not scanner.truncated
        are_sound = all(
            call.name in self._shape.schemas and THINK_END not in call.arguments for call in calls
        )
        return calls if is_final and are_sound else []

    def _try_block(self, trigger: str) -> Reading[None]:
        scanner = self._scanner
        scanner.record(self._text.take_held())

        def emit(call: ParsedCall) -> None:
            if not trigger and call.name not in self._shape.schemas:
                raise Malformed
            self._emit(call)
            scanner.record()

        try:
            if trigger in self._openers or not trigger:
                yield from self._read_block(trigger, emit)
            else:
                for call in (yield from self._unopened_calls(trigger)):
                    self._emit(call)
        except Malformed:
            self._text.add(scanner.stop_recording())
        else:
            scanner.stop_recording()
            yield from scanner.skip_space()

    def _unopened_calls(self, trigger: str) -> Reading[list[ParsedCall]]:
        """They must name known tools, and be followed by the closer or by the reply's end."""
        scanner, block = self._scanner, self._blocks[0]
        calls: list[ParsedCall] = []
        is_closed = yield from self._read_calls(block, calls.append)
        yield from scanner.skip_space()
        # Bare JSON may be an answer, even at the end.
        is_last = trigger.startswith("<") and not (yield from scanner.peek()) and not scanner.truncated
        if not (is_closed or is_last) or any(call.name not in self._shape.schemas for call in calls):
            raise Malformed
        return calls

    def _read_block(self, opener: str, on_call: Callable[[ParsedCall], None]) -> Reading[None]:
        scanner = self._scanner
        scanner.take(len(opener))
        yield from scanner.skip_space()
        first = yield from scanner.peek()
        blocks = [block for block in self._blocks if block.opener == opener]
        block = next((block for block in blocks if block.first_character == first), blocks[0])
        yield from scanner.accept_phrase(block.lead)
        yield from self._read_calls(block, on_call)

    def _read_calls(self, block: CallBlock, on_call: Callable[[ParsedCall], None]) -> Reading[bool]:
        """Whether the block's closer follows them."""
        scanner = self._scanner
        while True:
            on_call((yield from self._reader.read(block)))
            separated = yield from scanner.accept_phrase(block.separator)
            if block.lead == "[":
                separated &= not (yield from scanner.accept_phrase("]"))
            if (yield from scanner.accept_phrase(block.closer.removeprefix("]"))):
                return True
            space = yield from scanner.skip_space()
            if not (separated or (block.call_start and (yield from scanner.sees(block.call_start)))):
                scanner.unread(space)
                return False

    def _emit(self, call: ParsedCall) -> None:
        if self._shape.parallel_calls or not self.num_calls:
            call_id = call.id or f"call_{secrets.token_hex(12)}"
            self._deltas.append(CallStart(self.num_calls, call_id, call.name))
            self._deltas.append(ArgumentsDelta(self.num_calls, call.arguments))
            self.num_calls += 1
