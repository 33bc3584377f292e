"""Which network the ranks talk over."""

import ctypes
import os
import socket
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path

import psutil

from moeserve.errors import StartupError

LOOPBACK = "127.0.0.1"


class NoRoute(StartupError):
    """The name is not known, or its network cannot be reached."""


def route_to(
    host: str, port: int, family: socket.AddressFamily = socket.AF_UNSPEC
) -> tuple[socket.AddressFamily, str]:
    """This machine's own address on the way to `host`. Nothing is sent."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, family, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own = probe.getsockname()[0]
    except OSError as error:
        raise NoRoute(f"There is no route to --master-addr {host}: {error.strerror}.") from error
    if ip_address(own).is_loopback and host not in (own, "localhost"):
        raise StartupError(
            f"--master-addr {host} is a loopback address here: give one that other nodes reach."
        )
    return family, own


def confine_transports(own_address: str) -> None:
    """Keep gloo and NCCL to the interface with this address, unless the user has chosen one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own_address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
            return


def why_nccl_uses_tcp(environ: Mapping[str, str], root: Path = Path("/")) -> str | None:
    """What keeps NCCL from RDMA between nodes, if anything. NCCL itself falls back in silence."""
    chosen = environ.get("NCCL_NET", "")
    if chosen.lower() == "socket":
        return f"NCCL_NET is {chosen}"
    if chosen or environ.get("NCCL_NET_PLUGIN", "none") != "none":
        return None
    if environ.get("NCCL_IB_DISABLE", "0") != "0":
        return "NCCL_IB_DISABLE is set"
    if not any(root.glob("dev/infiniband/uverbs*")):
        return "there is no RDMA device under /dev/infiniband"
    if not any("ACTIVE" in state.read_text() for state in root.glob("sys/class/infiniband/*/ports/*/state")):
        return "no RDMA port is active"
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "libibverbs is not installed"
    return None
