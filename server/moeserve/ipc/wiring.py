"""Where the processes find each other. Each reads one ZeroMQ inbox and writes to the inboxes of others."""

import hmac
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq
from msgspec.structs import replace
from zmq.auth.thread import ThreadAuthenticator

from moeserve.config import Settings
from moeserve.errors import StartupError
from moeserve.ipc.protocol import Submit

logger = logging.getLogger(__name__)
Message = TypeVar("Message")

# Between nodes, ports count up from --master-port, which torch.distributed takes.
NODE_PORT_OFFSET = 1
FIRST_INBOX_OFFSET = 2

_MAX_MESSAGE_BYTES = 2**31


class Network(msgspec.Struct, frozen=True):
    """How a node's sockets are kept to the nodes that joined."""

    own_address: str  # on the interface that leads to node 0
    secret: bytes  # a CURVE key, in Z85: all nodes use this one pair, and accept no other

    def __repr__(self) -> str:
        return f"Network({self.own_address})"


class Wiring(msgspec.Struct, frozen=True):
    api: list[str]
    ranks: list[str]  # empty for API processes, which start before other nodes have joined
    data_parallel_size: int  # of the ranks that these API processes feed
    network: Network | None = None  # None on one node, whose sockets are in a private folder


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


def network_wiring(settings: Settings, node_hosts: list[str], api_count: int, network: Network) -> Wiring:
    parallel = settings.parallel
    first = parallel.master_port + FIRST_INBOX_OFFSET
    rank_hosts = [host for host in node_hosts for _ in ranks_of_node(settings, 0)]
    api_host, first_api = parallel.master_addr, first
    if parallel.data_parallel_hybrid_lb and parallel.node_rank:  # this node's own come after the ranks
        api_host, first_api = (
            network.own_address,
            first + parallel.world_size + parallel.node_rank * api_count,
        )
    return Wiring(
        [f"tcp://{api_host}:{first_api + index}" for index in range(api_count)],
        [f"tcp://{host}:{first + api_count + rank}" for rank, host in enumerate(rank_hosts)],
        len(parallel.api_ranks),
        network,
    )


def ranks_of_node(settings: Settings, node: int) -> range:
    count = settings.parallel.world_size // settings.parallel.nnodes
    return range(node * count, (node + 1) * count)


class _OnlyKey:
    def __init__(self, public_key: bytes) -> None:
        self._public_key = public_key

    def callback(self, domain: str, key: bytes) -> bool:
        return hmac.compare_digest(key, self._public_key)


@contextmanager
def open_context(network: Network | None) -> Iterator[zmq.Context]:
    """Between nodes, a thread beside it answers ZeroMQ's question whether a peer may connect (ZAP)."""
    with ExitStack() as held:
        context = zmq.Context()
        held.callback(context.destroy)
        if network:
            authenticator = ThreadAuthenticator(context)
            authenticator.configure_curve_callback(
                credentials_provider=_OnlyKey(zmq.curve_public(network.secret))
            )
            authenticator.start()
            held.callback(authenticator.stop)
        yield context


def open_inbox(context: zmq.Context, address: str, network: Network | None = None) -> zmq.Socket:
    socket = _socket(context, zmq.PULL)
    if network:
        address = f"tcp://{network.own_address}:{address.rpartition(':')[2]}"
        socket.curve_secretkey, socket.curve_server = network.secret, True
        socket.maxmsgsize = _MAX_MESSAGE_BYTES
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        socket.close()
        raise StartupError(f"Cannot listen at {address}: {zmq.strerror(error.errno or 0)}.") from error
    return socket


def open_outbox(context: zmq.Context, address: str, network: Network | None = None) -> zmq.Socket:
    socket = _socket(context, zmq.PUSH)
    if network:
        socket.curve_secretkey = network.secret
        socket.curve_publickey = socket.curve_serverkey = zmq.curve_public(network.secret)
    socket.connect(address)
    return socket


def drain(inbox: zmq.Socket, decoder: "msgspec.msgpack.Decoder[Message]", limit: int) -> list[Message]:
    """Up to `limit` of the messages that have arrived, without waiting."""
    messages: list[Message] = []
    while len(messages) < limit and inbox.get(zmq.EVENTS):
        data = inbox.recv()
        # Pixels have frames of their own, since copying a large image would hold up the loop.
        frames = inbox.recv_multipart(copy=False) if inbox.get(zmq.RCVMORE) else None
        try:
            message = decoder.decode(data)
            if frames and isinstance(message, Submit):
                pairs = zip(message.images, frames, strict=True)
                message.images = [replace(image, pixels=frame.buffer or None) for image, frame in pairs]
            messages.append(message)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            logger.warning("Dropped a message that is not ours: %s", error)
    return messages


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.hwm = 0  # no send may block or drop; the watchdog ends a reader that stays away
    socket.linger = 0
    socket.reconnect_ivl = 10
    socket.reconnect_ivl_max = 200
    return socket
