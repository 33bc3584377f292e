"""Where ranks find each other: a key-value store that rank 0 keeps."""

import socket
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from moeserve.config.parallel import ParallelSettings
from moeserve.errors import StartupError
from moeserve.parallel.network import LOOPBACK, confine_transports, route_to

POLL_SECONDS = 0.05


def meet(parallel: ParallelSettings, rank: int, timeout: float) -> dist.Store:
    """Wait until every rank has come, or name those that have not."""
    host, port = parallel.master_addr if parallel.nnodes > 1 else LOOPBACK, parallel.master_port
    family, own_address = route_to(host, port)
    confine_transports(own_address)
    deadline = time.monotonic() + timeout
    # Left to itself, the store listens on every interface.
    listener = _listen(family, own_address, port) if rank == 0 else None
    while listener is None and not _answers(host, port):
        if time.monotonic() > deadline:
            raise StartupError(f"Rank 0 did not answer at {host}:{port} within {timeout:g} s.")
        time.sleep(POLL_SECONDS)
    store = dist.TCPStore(
        host,
        port,
        is_master=rank == 0,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        master_listen_fd=listener,
    )
    if absent := _absentees(store, rank, parallel.world_size, deadline):
        per_node = parallel.world_size // parallel.nnodes
        names = ", ".join(f"rank {other} (node {other // per_node})" for other in absent)
        raise StartupError(f"Gave up waiting for {names} to join at {host}:{port}.")
    return store


def _absentees(store: dist.Store, rank: int, ranks: int, deadline: float) -> list[int]:
    absent = [other for other in range(ranks) if other != rank]
    with suppress(dist.DistError):  # rank 0 gave up first
        store.set(f"joined/{rank}", "")
        while absent := [other for other in absent if not store.check([f"joined/{other}"])]:
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
    return absent


def _listen(family: socket.AddressFamily, address: str, port: int) -> int:
    try:
        return socket.create_server((address, port), family=family).detach()
    except OSError as error:
        raise StartupError(f"Cannot listen on --master-port {port}: {error.strerror}.") from error


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True
