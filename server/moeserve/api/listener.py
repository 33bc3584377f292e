"""What the HTTP and gRPC ports have alike: the socket, the TLS certificate and the deadline for headers."""

import asyncio
import logging
import socket
import ssl
import sys

from moeserve.config.api import ApiSettings
from moeserve.errors import StartupError

logger = logging.getLogger(__name__)

BACKLOG = 8192
UNREAD_SECONDS = 300


def listen(api: ApiSettings, port: int, flag: str) -> socket.socket:
    try:
        listener = socket.create_server(
            (api.host, port),
            family=socket.AF_INET6 if ":" in api.host else socket.AF_INET,
            backlog=BACKLOG,
            reuse_port=api.api_server_count > 1,
            dualstack_ipv6=api.host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise StartupError(f"Cannot listen on {api.host}:{port} ({flag}): {error.strerror}.") from None
    if sys.platform == "linux":  # or a caller that never reads its reply would hold its memory for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * UNREAD_SECONDS)
    return listener


def tls_context(api: ApiSettings, protocol: str) -> ssl.SSLContext | None:
    if not api.ssl_certfile:
        if api.ssl_keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile.")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(api.ssl_certfile, api.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(f"--ssl-certfile and --ssl-keyfile must be a PEM pair: {error}.") from None
    return context


class HeaderDeadline:
    """Closes a connection, unless it is cancelled in time. Starting it again while it runs adds no time."""

    def __init__(self, transport: asyncio.Transport, seconds: float) -> None:
        self._transport = transport
        self._seconds = seconds
        self._timer: asyncio.TimerHandle | None = None
        self.start()

    def start(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._seconds, self._expire)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        logger.info("Closed a connection that sent no whole request headers in time (--max-header-seconds).")
        self._transport.close()
