"""The HTTP listener."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moeserve.api.http.app import build_app
from moeserve.api.listener import BACKLOG, HeaderDeadline, listen, tls_context
from moeserve.frontend.service import Frontend

logger = logging.getLogger(__name__)

_MAX_HEAD_BYTES = 2**16
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first


class _BoundedHead(HttpToolsProtocol):
    """uvicorn waits for a request's line and headers however long they take, and however long they grow."""

    def __init__(self, head_seconds: float, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._head_seconds = head_seconds
        self._head_bytes: int | None = 0  # None while a body arrives

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = HeaderDeadline(transport, self._head_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.cycle and self.cycle.response_complete:  # these bytes cancel uvicorn's keep-alive timer
            self._deadline.start()
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
            logger.info("Refused a request with 400: its headers are longer than %d bytes.", _MAX_HEAD_BYTES)
            self.send_400_response(f"The request's headers are longer than {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._deadline.cancel()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process drains before it stops listening, so signals are its business


class HttpServer:
    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self._uvicorn = _Uvicorn(config)
        self._serving = asyncio.create_task(self._uvicorn.serve([listener]))

    async def stop(self) -> None:
        self._uvicorn.should_exit = True
        await self._serving


async def start_http(frontend: Frontend, stop_seconds: int) -> HttpServer:
    """`stop_seconds` is what replies that are still being written get when the server stops."""
    api = frontend.settings.api
    config = uvicorn.Config(
        build_app(frontend),
        interface="asgi3",
        http=partial(_BoundedHead, frontend.settings.limits.max_header_seconds),  # type: ignore[arg-type]
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=stop_seconds,
    )
    config.load()
    config.ssl = tls_context(api, "http/1.1")
    return HttpServer(config, listen(api, api.port, "--port"))
