"""Checks the server's ports before any time is spent on loading, and picks those given as 0."""

import socket
from contextlib import ExitStack

from msgspec.structs import replace

from moeserve.config import Settings
from moeserve.errors import StartupError


def reserve_ports(settings: Settings, held: ExitStack) -> Settings:
    """The sockets in `held` never listen, so the processes that own the ports can still bind them."""
    api, parallel = settings.api, settings.parallel
    if parallel.serves_api:
        if api.port and api.port == api.grpc_port:
            raise StartupError(f"--port and --grpc-port are both {api.port}: change one.")
        port = _reserve(api.host, api.port, "--port", held)
        api = replace(api, port=port, grpc_port=_reserve(api.host, api.grpc_port, "--grpc-port", held))
    if parallel.nnodes == 1 and parallel.world_size > 1:  # so that one machine can run several servers
        parallel = replace(parallel, master_port=_reserve("127.0.0.1", 0, "--master-port", held))
    return replace(settings, api=api, parallel=parallel)


def _reserve(host: str, port: int, flag: str, held: ExitStack) -> int:
    try:
        family, kind, _, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        placeholder = held.enter_context(socket.socket(family, kind))
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise StartupError(f"Cannot listen on {host}:{port} ({cause}): change {flag} or --host.") from error
    return placeholder.getsockname()[1]
