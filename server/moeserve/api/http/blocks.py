"""A reply as blocks that open, grow and close, which is how the Responses and Messages routes tell it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from moeserve.frontend.chat.conversation import ArgumentsDelta, CallStart, Delta, ReasoningDelta, TextDelta

Kind = Literal["reasoning", "text", "call"]

_KINDS: dict[type, Kind] = {
    ReasoningDelta: "reasoning",
    TextDelta: "text",
    CallStart: "call",
    ArgumentsDelta: "call",
}


@dataclass
class ContentBlock:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "grow", "close"], ContentBlock]


class ContentBlocks:
    def __init__(self) -> None:
        self.all: list[ContentBlock] = []
        self._open: ContentBlock | None = None

    def feed(self, deltas: list[Delta], last: bool) -> Iterator[Change]:
        """When a block grows, the new part is the last of its pieces."""
        for delta in deltas:
            kind = _KINDS[type(delta)]
            if self._open is None or self._open.kind != kind or isinstance(delta, CallStart):
                yield from self._close()
                self._open = ContentBlock(len(self.all), kind)
                if isinstance(delta, CallStart):
                    self._open.call_id, self._open.name = delta.id, delta.name
                self.all.append(self._open)
                yield "open", self._open
            if not isinstance(delta, CallStart):
                self._open.pieces.append(delta.text)
                yield "grow", self._open
        if last:
            yield from self._close()

    def _close(self) -> Iterator[Change]:
        if self._open:
            yield "close", self._open
            self._open = None


def blocks_of(deltas: list[Delta]) -> list[ContentBlock]:
    return [block for change, block in ContentBlocks().feed(deltas, last=True) if change == "close"]
