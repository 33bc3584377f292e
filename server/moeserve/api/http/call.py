"""What a route's handler is given, and what it may return."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import msgspec

from moeserve.api.access import accepted_key
from moeserve.frontend.errors import RequestError
from moeserve.frontend.events import Update
from moeserve.frontend.generation import Generation
from moeserve.frontend.request import GenerationRequest
from moeserve.frontend.service import Frontend

encode_json = msgspec.json.Encoder().encode


class Call(contextlib.ExitStack):
    """One HTTP request. What it generates is closed once the reply is written or the caller has gone."""

    def __init__(self, frontend: Frontend, request_id: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        self.frontend = frontend
        self.request_id = request_id
        self._headers = headers

    @property
    def api_key(self) -> str:
        """The caller's; empty if the server has none."""
        return accepted_key(self.frontend.settings.api, self._headers) or ""

    async def generate(self, request: GenerationRequest) -> Generation:
        headers = self._headers
        request.trace_headers = {
            name: headers[name] for name in ("traceparent", "tracestate") if name in headers
        }
        return self.enter_context(await self.frontend.generate(request))

    def model_name(self, asked: str | None) -> str:
        return asked or self.frontend.model_names[0]


class EventStream(Protocol):
    """Writes a generation as server-sent events."""

    generation: Generation

    def encode(self, update: Update) -> bytes: ...

    async def finish(self) -> bytes: ...

    def fail(self, error: RequestError) -> bytes: ...


@dataclass(frozen=True)
class Text:
    body: str = ""
    media_type: str = "text/plain; charset=utf-8"


def data_event(payload: msgspec.Struct) -> bytes:
    return b"data: %b\n\n" % encode_json(payload)


def named_event(name: str, payload: msgspec.Struct) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode_json(payload))
