"""vLLM's ZeroMQ stream of one rank's events, which llm-d and Dynamo read."""

import asyncio
import time
from collections import deque
from itertools import count

import msgspec
import zmq
import zmq.asyncio

from moeserve.config.kv import EventSettings
from moeserve.errors import StartupError
from moeserve.frontend.kv_events.index import Event

_END_OF_REPLAY = b"\xff" * 8


class Publisher:
    def __init__(self, settings: EventSettings, rank: int) -> None:
        self._rank, self._topic, self._numbers = rank, settings.topic.encode(), count()
        self._sent: deque[list[bytes]] = deque(
            maxlen=settings.buffer_steps if settings.replay_endpoint else 0
        )
        self._context = zmq.Context()
        self._context.linger = 0
        # As in vLLM, an endpoint that names a host is a subscriber's, and we connect to it.
        binds = any(sign in settings.endpoint for sign in ("*", "::", "ipc://"))
        self._socket = self._open(zmq.PUB, settings.endpoint, binds, settings.hwm)
        self._replaying = None
        if settings.replay_endpoint:
            replay = self._open(zmq.ROUTER, settings.replay_endpoint, True, 2 * settings.buffer_steps)
            self._replaying = asyncio.create_task(self._replay(replay))

    def publish(self, events: list[Event]) -> None:
        frames = [
            self._topic,
            next(self._numbers).to_bytes(8),
            msgspec.msgpack.encode([time.time(), events, self._rank]),
        ]
        self._socket.send_multipart(frames)
        self._sent.append(frames)

    def close(self) -> None:
        if self._replaying:
            self._replaying.cancel()
        self._context.destroy()

    def _open(self, kind: int, endpoint: str, binds: bool, hwm: int) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.hwm, socket.ipv6, socket.maxmsgsize = hwm, "[" in endpoint, 2**16
        try:
            base, _, port = endpoint.rpartition(":")
            if self._rank:
                is_tcp = endpoint.startswith("tcp://")
                endpoint = f"{base}:{int(port) + self._rank}" if is_tcp else f"{endpoint}_dp{self._rank}"
            (socket.bind if binds else socket.connect)(endpoint)
        except (zmq.ZMQError, ValueError) as error:
            self._context.destroy()
            raise StartupError(f"Cannot open {endpoint} for --kv-events-config: {error}.") from None
        return socket

    async def _replay(self, socket: zmq.Socket) -> None:
        """A request is the first number that the subscriber lacks."""
        requests = zmq.asyncio.Socket(socket)
        while True:
            *address, first = await requests.recv_multipart()
            for frames in [*(each for each in self._sent if each[1] >= first), [b"", _END_OF_REPLAY, b""]]:
                await requests.send_multipart([*address, *frames])
