"""The sockets on which workers claim and release tickets. The pages themselves go by NIXL."""

import logging
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import ip_address, ip_network

import msgspec
import zmq

from moeserve.errors import StartupError
from moeserve.ipc.protocol import Ticket
from moeserve.scheduler.handover import Answer, Denied, Question

logger = logging.getLogger(__name__)

# Clients choose the ports, so the connections that they can make us open are bounded.
MAX_CONNECTIONS = 256
QUESTION_BYTES = 1024
ANSWER_BYTES = 2**26

_NOT_OURS = msgspec.DecodeError, UnicodeError, RecursionError


def resolve(host: str) -> str:
    try:
        return str(socket.getaddrinfo(host, None, 0 if ":" in host else socket.AF_INET)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot look up --kv-transfer-host {host}: {error}.") from None


class ZmqSideChannel:
    def __init__(self, host: str, peers: Sequence[str]) -> None:
        self._host = host
        self._networks = [ip_network(each, strict=False) for each in (host, "127.0.0.1", *peers)]
        self._context = zmq.Context()
        self._context.linger = 0
        self._connections: OrderedDict[tuple[str, int], zmq.Socket] = OrderedDict()
        self._poller = zmq.Poller()
        self._answers = msgspec.msgpack.Decoder(Answer)
        self._listener: zmq.Socket | None = None

    def allows(self, host: str) -> bool:
        """Only addresses count: a name could point anywhere, and looking it up would block."""
        try:
            return "%" not in host and any(ip_address(host) in network for network in self._networks)
        except ValueError:
            return False

    def ask(self, ticket: Ticket, question: Question) -> None:
        if (connection := self._connections.get(address := (ticket.host, ticket.port))) is None:
            if len(self._connections) == MAX_CONNECTIONS:
                self._disconnect(next(iter(self._connections)))
            connection = self._connections[address] = self._socket(zmq.DEALER, ticket.host, ANSWER_BYTES)
            connection.reconnect_ivl_max = 5000
            connection.connect(_endpoint(*address))
            self._poller.register(connection, zmq.POLLIN)
        self._connections.move_to_end(address)
        with suppress(zmq.Again):
            connection.send(msgspec.msgpack.encode(question), zmq.NOBLOCK)

    def answers(self) -> list[Answer]:
        answers = []
        for connection, _ in self._poller.poll(0):
            while connection.poll(0):
                with suppress(*_NOT_OURS):
                    answers.append(self._answers.decode(connection.recv()))
        return answers

    def hang_up(self, ticket: Ticket) -> None:
        self._disconnect((ticket.host, ticket.port))

    def listen(self, port: int) -> tuple[str, int]:
        """Returns the address that tickets must name."""
        self._listener = listener = self._socket(zmq.ROUTER, self._host, QUESTION_BYTES)
        try:
            listener.bind(_endpoint(self._host, port))
        except zmq.ZMQError as error:
            raise StartupError(
                f"Cannot listen at {self._host}, port {port} (--kv-transfer-host, --kv-transfer-port): "
                f"{zmq.strerror(error.errno or 0)}."
            ) from None
        return self._host, int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def serve(self, answer: Callable[[Question], Answer]) -> None:
        listener, self._listener = self._listener, None
        threading.Thread(target=self._serve, args=(listener, answer), name="claims", daemon=True).start()

    def close(self) -> None:
        for each in filter(None, (*self._connections.values(), self._listener)):
            each.close()
        self._context.term()

    def _serve(self, listener: zmq.Socket, answer: Callable[[Question], Answer]) -> None:
        questions = msgspec.msgpack.Decoder(Question)
        with listener, suppress(zmq.ContextTerminated):
            while True:
                sender, *_, frame = listener.recv_multipart(copy=False)
                try:
                    question = questions.decode(frame.buffer)
                except _NOT_OURS:
                    continue
                # A grant lets its holder read the whole cache, so a valid ticket alone is not enough.
                if self.allows(host := str(frame.get("Peer-Address"))):
                    reply = answer(question)
                else:
                    logger.warning(
                        "Refused a KV transfer to %s, which is not among --kv-transfer-peers.", host
                    )
                    reply = Denied(question.claimant, f"{host} is not among its --kv-transfer-peers")
                listener.send_multipart([sender, msgspec.msgpack.encode(reply)])

    def _socket(self, kind: int, host: str, largest: int) -> zmq.Socket:
        made = self._context.socket(kind)
        made.ipv6, made.maxmsgsize = ":" in host, largest
        return made

    def _disconnect(self, address: tuple[str, int]) -> None:
        if connection := self._connections.pop(address, None):
            self._poller.unregister(connection)
            connection.close()


def _endpoint(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
