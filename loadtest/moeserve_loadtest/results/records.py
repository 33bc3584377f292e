"""One request, and what happened to it. Times are `time.perf_counter` readings, which processes share."""

from array import array
from typing import Any

from msgspec import Struct, field

Message = dict[str, Any]


class Request(Struct):
    messages: list[Message]
    max_tokens: int
    keep_text: bool = False

    @property
    def prompt(self) -> str:
        """The messages as plain text, for the backends that apply no chat template."""
        return "\n".join(text_of(message) for message in self.messages)


class Record(Struct):
    scheduled: float = 0.0  # when the arrival process asked for it
    ready: float = 0.0  # when the concurrency limit let it go
    sent: float = 0.0
    ended: float = 0.0
    times: array = field(default_factory=lambda: array("d"))  # the arrival of each chunk that bore tokens
    totals: array = field(default_factory=lambda: array("d"))  # tokens so far at each, if the server says
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int | None = None
    has_usage: bool = False
    finish_reason: str | None = None
    text: str = ""
    prompt: str = ""  # its start only
    failure: str | None = None  # the cause, in a few words that requests share
    error: str = ""

    def fail(self, cause: str, error: str = "") -> None:
        """Keeps the first cause: later ones are its consequences."""
        if self.failure is None:
            self.failure, self.error = cause, " ".join(error.split())[:300] or cause

    @property
    def ttft(self) -> float:
        return float(self.times[0]) - self.sent

    @property
    def e2el(self) -> float:
        return float(self.times[-1]) - self.sent

    @property
    def tpot(self) -> float:
        return (self.e2el - self.ttft) / (self.output_tokens - 1) if self.output_tokens > 1 else 0.0

    @property
    def wait(self) -> float:
        """The time spent in the client, for a free slot or through its own lag."""
        return self.sent - self.scheduled


def text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")
