"""What a generation gives back, in no protocol's terms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from msgspec import Struct

from moeserve.frontend.chat.conversation import Delta, TextDelta


class Candidate(Struct, gc=False):
    """A token at one position."""

    token_id: int
    text: str  # U+FFFD stands for a part of a character
    utf8: bytes
    logprob: float  # finite: -9999 stands for minus infinity


class ScoredToken(Candidate, gc=False):
    """The token that was taken, with the likeliest candidates for its position, best first."""

    rank: int
    top: list[Candidate]


@dataclass
class Prompt:
    """Comes with each choice's first update."""

    token_ids: list[int]
    text: str | None  # only for `echo`
    score: Callable[[], list[ScoredToken]] | None

    @cached_property
    def logprobs(self) -> list[ScoredToken] | None:
        """For token_ids[1:]. There may be millions, so the thread that writes the reply makes them."""
        return self.score() if self.score else None


class Finish(Struct):
    reason: Literal["stop", "length", "tool_calls"]
    matched: str | int | None = None  # the request's stop string or stop token; None for the model's own


class Update(Struct, gc=False):
    """What one step added to one choice. A choice's updates add up to one that holds its whole reply."""

    index: int  # the prompt's position × n + the sample's
    token_ids: list[int]
    deltas: list[Delta]
    logprobs: list[ScoredToken] | None = None  # one for each of token_ids
    prompt: Prompt | None = None
    finish: Finish | None = None

    @property
    def text(self) -> str:
        return "".join([delta.text for delta in self.deltas if type(delta) is TextDelta])

    def extend(self, later: "Update") -> None:
        self.token_ids += later.token_ids
        self.deltas += later.deltas
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish = later.finish


class Usage(Struct):
    """Over all choices, so far. A prompt counts once, whatever `n` is."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


class Timings(Struct):
    """Seconds, for the first choice to get a token."""

    queue: float = 0.0
    first_token: float = 0.0  # since the request arrived
    total: float = 0.0  # from its arrival to the last token of any choice
