"""Reading text that arrives in pieces.

A reader is a generator that yields whenever it needs more text, so it is written as if it had the whole
reply, and its result cannot depend on where the pieces were cut.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_MAX_BACKTRACKS = 16  # each may read the rest of the reply again


class Malformed(Exception):
    """The text is not the tool call that it began as."""


@functools.cache
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern for a whole marker, and one for the start of a marker at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    return re.compile(whole), re.compile(f"(?:{'|'.join(map(re.escape, starts))})\\Z")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # it ended, but not by the model's choice
        self._backtracks = 0
        self._text = ""
        self._position = 0
        self._tape: list[str] | None = None

    def append(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def record(self, start: str = "") -> None:
        """Keep what is taken from here on, in case it has to be given back as text."""
        self._tape = [start]

    def stop_recording(self) -> str:
        taken, self._tape = "".join(self._tape or ()), None
        return taken

    def take(self, length: int) -> str:
        taken = self._text[self._position : self._position + length]
        self._position += len(taken)
        if self._tape is not None:
            self._tape.append(taken)
        return taken

    def unread(self, text: str) -> None:
        """Put back the text that was taken last."""
        if len(text) <= self._position:
            self._position -= len(text)
        else:
            self._text, self._position = text + self._text[self._position :], 0
        excess = len(text)
        while excess > 0 and self._tape:
            piece = self._tape.pop()
            if (excess := excess - len(piece)) < 0:
                self._tape.append(piece[:-excess])

    def backtrack(self, text: str) -> None:
        """As `unread`, for text that may be read many times over."""
        self._backtracks += 1
        if self._backtracks > _MAX_BACKTRACKS:
            raise Malformed
        self.unread(text)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the reply."""
        while self._position == len(self._text) and not self.ended:
            yield
        return self._text[self._position : self._position + 1]

    def take_while(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Take the characters that `run`, a starred class, matches."""
        while True:
            if (match := run.match(self._text, self._position)) and match.end() > self._position:
                sink(self.take(match.end() - self._position))
            if self._position < len(self._text) or self.ended:
                return
            yield

    def read(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.take_while(run, pieces.append)
        return "".join(pieces)

    def skip_space(self) -> Reading[str]:
        return (yield from self.read(_SPACE))

    def sees(self, literal: str) -> Reading[bool]:
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or self.ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def accept(self, literal: str) -> Reading[bool]:
        found = yield from self.sees(literal)
        if found:
            self.take(len(literal))
        return found

    def expect(self, phrase: str) -> Reading[None]:
        """Take the phrase, whatever white space comes before its words."""
        for word in phrase.split():
            yield from self.skip_space()
            if not (yield from self.accept(word)):
                raise Malformed

    def accept_phrase(self, phrase: str) -> Reading[bool]:
        """As `expect`, but take nothing unless all of it comes next."""
        taken = ""
        for word in phrase.split():
            taken += yield from self.skip_space()
            if not (yield from self.accept(word)):
                self.unread(taken)
                return False
            taken += word
        return bool(taken)

    def take_until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Pass on the text before the first marker, and return that marker, which is left to be taken."""
        whole, partial = _marker_patterns(markers)
        while True:
            found = whole.search(self._text, self._position)
            held = found or (
                None if self.ended or not markers else partial.search(self._text, self._position)
            )
            end = held.start() if held else len(self._text)
            if end > self._position:
                sink(self.take(end - self._position))
            if found or self.ended:
                return found.group() if found else None
            yield
