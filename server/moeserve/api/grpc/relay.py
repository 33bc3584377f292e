"""The gRPC port. It passes each connection on to grpcio, and notes how much of each call's message has come.

grpcio shows a message only once it holds all of it, and waits for ever for headers that are never finished.
But flow control keeps a message with its sender until the call reads it. So with the size known from here,
the guard can refuse a message, or charge it as it arrives, before it takes any memory.

Only the frames from the client are looked at (RFC 9113, section 4.1). Each call gets one more header,
whose value is the guard's ticket for its `Upload`.
"""

import asyncio
import logging
import secrets
import struct
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from moeserve.api.listener import HeaderDeadline

logger = logging.getLogger(__name__)

TICKET_HEADER = "x-moeserve-upload"
MAX_FRAME_BYTES = 2**14
PREFIX_BYTES = 5  # before each message: whether it is compressed, and its size

_PREFACE_BYTES = 24
_FRAME_HEADER = struct.Struct(">BHBBI")  # the length's high byte and the rest of it, type, flags, stream
_DATA, _HEADERS, _CONTINUATION = 0, 1, 9
_END_STREAM, _END_HEADERS = 1, 4
_UNCLAIMED_SECONDS = 120  # grpcio itself refuses some calls, and the guard never hears of those


class Upload:
    """What the client has sent in one call."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.arrived = 0  # bytes, prefixes included
        self.on_arrival: Callable[[], None] = lambda: None
        self.announced = asyncio.Event()  # the first prefix is whole, or will never be
        self._prefix = b""

    @property
    def compressed(self) -> bool:
        return self._prefix[:1] == b"\1"

    @property
    def size(self) -> int:
        """Of the first message, as it travels."""
        return int.from_bytes(self._prefix[1:])

    def take(self, data: bytes, is_last: bool) -> None:
        self._prefix += data[: PREFIX_BYTES - len(self._prefix)]
        self.arrived += len(data)
        if is_last or self.arrived >= PREFIX_BYTES:
            self.announced.set()
        self.on_arrival()


class Relay:
    def __init__(self, grpcio_socket: str, header_seconds: float) -> None:
        self.grpcio_socket = grpcio_socket
        self.header_seconds = header_seconds
        self.connections: set[ClientSide] = set()
        self._unclaimed: OrderedDict[str, Upload] = OrderedDict()

    def register(self, upload: Upload) -> str:
        unclaimed = self._unclaimed
        while unclaimed and next(iter(unclaimed.values())).began_at < upload.began_at - _UNCLAIMED_SECONDS:
            unclaimed.popitem(last=False)
        unclaimed[ticket := secrets.token_hex(12)] = upload
        return ticket

    def claim(self, ticket: str) -> Upload | None:
        return self._unclaimed.pop(ticket, None)


class _Side(asyncio.Protocol):
    """Writes what it reads to the other side, and reads only as fast as that takes it."""

    transport: asyncio.Transport

    def __init__(self, other: "_Side | None" = None) -> None:
        self.other = other

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.other and not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self) -> None:
        if self.other:
            self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.other:
            self.other.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.other:
            self.other.transport.close()


class ClientSide(_Side):
    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.closed = asyncio.Event()
        self._relay = relay
        self._unsent = b""
        self._preface_due = _PREFACE_BYTES
        self._uploads: WeakValueDictionary[int, Upload] = WeakValueDictionary()  # by stream
        self._newest_stream = 0
        self._in_headers = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._relay.connections.add(self)
        self._deadline = HeaderDeadline(transport, self._relay.header_seconds)
        self._connecting = asyncio.create_task(self._connect())

    def connection_lost(self, exc: Exception | None) -> None:
        self._connecting.cancel()
        self._deadline.cancel()
        self._relay.connections.discard(self)
        self.closed.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        data = self._unsent + data
        if self.other is None:
            self._unsent = data
            return self.transport.pause_reading()
        at = min(self._preface_due, len(data))
        self._preface_due -= at
        passed = [data[:at]]
        while at + _FRAME_HEADER.size <= len(data):
            high, low, kind, flags, stream = _FRAME_HEADER.unpack_from(data, at)
            if high or low > MAX_FRAME_BYTES:
                logger.info("Closed a connection to the gRPC port that does not speak HTTP/2.")
                return self.transport.close()
            start = at + _FRAME_HEADER.size
            if start + low > len(data):
                break
            at = start + low
            passed += self._pass_on(kind, flags, stream & 0x7FFF_FFFF, data[start:at])
            if not self._in_headers:
                self._deadline.cancel()
        self._unsent = data[at:]
        if self._unsent or self._in_headers:
            self._deadline.start()
        return super().data_received(b"".join(passed))

    def _pass_on(self, kind: int, flags: int, stream: int, payload: bytes) -> list[bytes]:
        if kind == _DATA and (upload := self._uploads.get(stream)):
            upload.take(payload, bool(flags & _END_STREAM))  # like grpcio, this takes padding for data
        elif kind in (_HEADERS, _CONTINUATION):
            self._in_headers = not flags & _END_HEADERS
            if not self._in_headers and stream > self._newest_stream:
                return _frame(kind, flags ^ _END_HEADERS, stream, payload) + self._ticket_frame(stream, flags)
        return _frame(kind, flags, stream, payload)

    def _ticket_frame(self, stream: int, flags: int) -> list[bytes]:
        self._newest_stream = stream
        self._uploads[stream] = upload = Upload()
        upload.take(b"", bool(flags & _END_STREAM))
        name, value = TICKET_HEADER.encode(), self._relay.register(upload).encode()
        # A literal that is not indexed leaves the client's HPACK table as it is (RFC 7541, section 6.2.2).
        return _frame(
            _CONTINUATION, _END_HEADERS, stream, b"\0%c%b%c%b" % (len(name), name, len(value), value)
        )

    async def _connect(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            _, self.other = await loop.create_unix_connection(lambda: _Side(self), self._relay.grpcio_socket)
        except OSError as error:
            logger.warning("A gRPC connection could not be taken: %s.", error.strerror)
            self.transport.close()
        else:
            self.transport.resume_reading()
            self.data_received(b"")


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> list[bytes]:
    return [_FRAME_HEADER.pack(0, len(payload), kind, flags, stream), payload]
