"""Where the processes find each other. Each reads one ZeroMQ inbox and writes to the inboxes of others."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq

from moeserve.config import Settings
from moeserve.errors import StartupError

logger = logging.getLogger(__name__)
Message = TypeVar("Message")

# Between nodes, ports count up from --master-port, which torch.distributed takes.
NODE_PORT_OFFSET = 1
FIRST_INBOX_OFFSET = 2


class Wiring(msgspec.Struct, frozen=True):
    api: list[str]
    ranks: list[str]  # empty for API processes, which start before other nodes have joined
    data_parallel_size: int


class RankAddress(msgspec.Struct, tag=True):
    """Tells an API process where a data-parallel rank takes requests."""

    rank: int
    address: str


def local_wiring(settings: Settings, run_dir: Path) -> Wiring:
    return Wiring(
        [f"ipc://{run_dir}/api-{index}" for index in range(settings.api.api_server_count)],
        [f"ipc://{run_dir}/rank-{rank}" for rank in range(settings.parallel.world_size)],
        settings.parallel.data_parallel_size,
    )


def network_wiring(settings: Settings, node_hosts: list[str]) -> Wiring:
    parallel, api_count = settings.parallel, settings.api.api_server_count
    first = parallel.master_port + FIRST_INBOX_OFFSET
    rank_hosts = [host for host in node_hosts for _ in ranks_of_node(settings, 0)]
    return Wiring(
        [f"tcp://{parallel.master_addr}:{first + index}" for index in range(api_count)],
        [f"tcp://{host}:{first + api_count + rank}" for rank, host in enumerate(rank_hosts)],
        parallel.data_parallel_size,
    )


def ranks_of_node(settings: Settings, node: int) -> range:
    count = settings.parallel.world_size // settings.parallel.nnodes
    return range(node * count, (node + 1) * count)


def open_inbox(context: zmq.Context, address: str) -> zmq.Socket:
    socket = _socket(context, zmq.PULL)
    is_tcp = address.startswith("tcp://")
    try:
        socket.bind(f"tcp://*:{address.rpartition(':')[2]}" if is_tcp else address)
    except zmq.ZMQError as error:
        socket.close()
        raise StartupError(f"Cannot listen at {address}: {zmq.strerror(error.errno or 0)}.") from error
    return socket


def open_outbox(context: zmq.Context, address: str) -> zmq.Socket:
    socket = _socket(context, zmq.PUSH)
    socket.connect(address)
    return socket


def drain(inbox: zmq.Socket, decoder: "msgspec.msgpack.Decoder[Message]", limit: int) -> list[Message]:
    """Up to `limit` of the messages that have arrived, without waiting."""
    messages: list[Message] = []
    while len(messages) < limit and inbox.get(zmq.EVENTS):
        try:
            messages.append(decoder.decode(inbox.recv()))
        except msgspec.DecodeError as error:
            logger.warning("Dropped a message that is not ours: %s", error)
    return messages


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.hwm = 0  # no send may block or drop; the watchdog ends a reader that stays away
    socket.linger = 0
    socket.reconnect_ivl = 10
    socket.reconnect_ivl_max = 200
    return socket
