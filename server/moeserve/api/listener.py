"""The listening sockets and the TLS certificate, which are alike for HTTP and gRPC."""

import socket
import ssl
import sys

from moeserve.config.api import ApiSettings
from moeserve.errors import StartupError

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
