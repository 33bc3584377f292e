"""What every client offers, and the part of reading a stream that does not depend on the protocol."""

import ssl
import time
from array import array
from typing import Protocol

from msgspec import Struct

from moeserve_loadtest.results.records import Record, Request

CONNECTION = "connection"
TIMEOUT = "timeout"
STREAM_ERROR = "error in stream"
MALFORMED = "malformed stream"
CUT_OFF = "cut off"
SHORT = "ended short"

CONNECT_TIMEOUT = 30.0
KEY_HINT = "pass the right one with --api-key or OPENAI_API_KEY"


class ServedModel(Struct, frozen=True):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class Sender(Protocol):
    async def send(self, request: Request) -> Record:
        """Whatever the server does, this returns a record rather than raising."""


class Client(Sender, Protocol):
    async def models(self) -> list[ServedModel]:
        """Empty if the server does not list them. Raises BenchError if it is unreachable or refuses."""

    async def aclose(self) -> None: ...


def describe_network_error(error: Exception) -> str:
    """A clause, to follow a colon."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted (SSL_CERT_FILE names one that is; --insecure accepts any)"
    if isinstance(error, ssl.SSLError):
        return f"the TLS handshake failed with {error.reason} (does this port use TLS?)"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return str(getattr(error, "strerror", None) or error) or "it closed the connection"


class Stream:
    """Collects one reply's chunks into a record. The clock starts when this is made."""

    def __init__(self, request: Request) -> None:
        self._keep_text = request.keep_text
        self._text = bytearray()  # far smaller than a list of pieces
        self._blanks: list[int] = []
        self.record = Record(sent=time.perf_counter())

    def chunk(self, now: float, text: str, total: int | None) -> None:
        record = self.record
        if total is not None:
            if total == (record.totals[-1] if record.totals else 0) and not text:
                return
            record.totals.append(total)
        if text:
            self._text += text.encode()
        else:
            self._blanks.append(len(record.times))
        record.times.append(now)

    def usage(self, input_tokens: int, output_tokens: int, cached_tokens: int | None) -> None:
        record = self.record
        record.input_tokens, record.output_tokens, record.has_usage = input_tokens, output_tokens, True
        if cached_tokens is not None:
            record.cached_tokens = cached_tokens

    def time_out(self) -> None:
        self.record.fail(TIMEOUT, f"No end after {time.perf_counter() - self.record.sent:.3g} s.")

    def close(self) -> Record:
        record = self.record
        record.ended = time.perf_counter()
        if record.finish_reason is None:
            record.fail(CUT_OFF, f"The stream ended after {len(record.times)} chunks with no finish reason.")
        elif record.finish_reason in ("error", "abort"):
            record.fail(STREAM_ERROR, f"The finish reason was '{record.finish_reason}'.")
        elif not record.times:
            record.fail(SHORT, "The reply held no tokens.")
        if len(record.totals) != len(record.times):
            del record.totals[:]
            self._drop_idle_blanks()
        if self._keep_text or not record.has_usage:
            record.text = self._text.decode()
        return record

    def _drop_idle_blanks(self) -> None:
        """An empty chunk is either a token with no text or no token at all. The token count tells which."""
        record, idle = self.record, set(self._blanks)
        chunks = len(record.times)
        if chunks - 1 in idle and chunks == record.output_tokens + 1 > 1:
            idle = {chunks - 1}  # it only carried the finish reason
        elif chunks in (record.output_tokens, len(idle)):
            return
        if idle:
            record.times = array("d", (at for index, at in enumerate(record.times) if index not in idle))
