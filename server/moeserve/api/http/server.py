"""The HTTP listener."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from moeserve.api.http.app import build_app
from moeserve.config.api import ApiSettings
from moeserve.errors import StartupError
from moeserve.frontend.service import Frontend

_BACKLOG = 8192
_MAX_HEAD_BYTES = 2**16
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection, so that they close it first


class _BoundedHead(HttpToolsProtocol):
    """uvicorn's fast parser keeps a request's line and headers, however long they grow."""

    _head_bytes: int | None = 0  # None while a body arrives

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are longer than {_MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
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
    if api.ssl_keyfile and not api.ssl_certfile:
        raise StartupError("--ssl-keyfile needs --ssl-certfile.")
    config = uvicorn.Config(
        build_app(frontend),
        interface="asgi3",
        http=_BoundedHead,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=stop_seconds,
        ssl_keyfile=api.ssl_keyfile,
        ssl_certfile=api.ssl_certfile,
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(
            f"The TLS certificate {api.ssl_certfile} or its key cannot be used: {error}."
        ) from None
    return HttpServer(config, _listen(api))


def _listen(api: ApiSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in api.host else socket.AF_INET
    try:
        return socket.create_server(
            (api.host, api.port),
            family=family,
            backlog=_BACKLOG,
            reuse_port=api.api_server_count > 1,
            dualstack_ipv6=api.host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise StartupError(f"Cannot listen on {api.host}:{api.port}: {error.strerror}.") from None
