"""POST over HTTP/2, with each piece of a reply handed over in the socket's own callback.

gRPC's library passes every message through other threads, which is slow and blurs arrival times.
The h2 library drops open streams when a server announces a graceful shutdown.
"""

import asyncio
import itertools
import ssl
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import hpack
from hyperframe import frame as frames
from hyperframe.exceptions import HyperframeError
from hyperframe.frame import Frame, SettingsFrame

from moeserve_loadtest.clients.base import CONNECT_TIMEOUT

# Several connections reach all of a server's processes.
STREAMS_PER_CONNECTION = 64
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
FRAME_HEADER = struct.Struct(">LBL")
FRAME_BYTES, FIRST_WINDOW_BYTES, WINDOW_BYTES = 2**14, 2**16 - 1, 2**30
END_STREAM, PADDED = 0x1, 0x8  # flags of a data frame
CANCEL = 0x8  # an error code

Headers = dict[str, str]
Receiver = Callable[[bytes], None]


class NotHttp2Error(ConnectionError):
    """The port took the connection, but no HTTP/2 came back."""


@dataclass
class _Exchange:
    unsent: memoryview
    receive: Receiver
    ended: asyncio.Future[Exception | None]
    credit: int = 0  # bytes that may be sent, besides the server's initial window
    headers: Headers = field(default_factory=dict)  # trailers too
    finished: bool = False

    def finish(self, error: Exception | None = None) -> None:
        """The server has ended the stream."""
        self.finished = True
        self.end(error)

    def end(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.settled = asyncio.Event()  # the server has sent its settings, or has gone
        self.usable = False
        self._exchanges: dict[int, _Exchange] = {}
        self._ids = itertools.count(1, 2)
        self._encoder, self._decoder = hpack.Encoder(), hpack.Decoder()
        self._settings = {SettingsFrame.INITIAL_WINDOW_SIZE: FIRST_WINDOW_BYTES}
        self._credit = FIRST_WINDOW_BYTES
        self._unacknowledged = 0
        self._unread = self._header_block = b""
        self._block_ends_stream = False

    @property
    def closed(self) -> bool:
        return self._transport.is_closing()

    @property
    def has_room(self) -> bool:
        allowed = self._settings.get(SettingsFrame.MAX_CONCURRENT_STREAMS, STREAMS_PER_CONNECTION)
        return self.usable and len(self._exchanges) < min(allowed, STREAMS_PER_CONNECTION)

    async def post(self, headers: Headers, body: bytes, receive: Receiver) -> Headers:
        stream_id, ended = next(self._ids), asyncio.get_running_loop().create_future()
        exchange = self._exchanges[stream_id] = _Exchange(memoryview(body), receive, ended)
        try:
            self._write(*self._header_frames(stream_id, headers), *self._body_frames(stream_id, exchange))
            if error := await ended:
                raise error
            return exchange.headers
        finally:
            del self._exchanges[stream_id]
            if exchange.unsent or not exchange.finished:
                self._write(frames.RstStreamFrame(stream_id, CANCEL))

    def close(self) -> None:
        self.usable = False
        self._transport.abort()
        self.settled.set()
        for exchange in self._exchanges.values():
            exchange.end(ConnectionError("the connection closed"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.write(PREFACE)
        ours = {SettingsFrame.ENABLE_PUSH: 0, SettingsFrame.INITIAL_WINDOW_SIZE: WINDOW_BYTES}
        self._write(SettingsFrame(settings=ours), frames.WindowUpdateFrame(0, WINDOW_BYTES))

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        data, start = self._unread + data, 0
        try:
            while (body := start + FRAME_HEADER.size) <= len(data):
                length_and_kind, flags, stream_id = FRAME_HEADER.unpack_from(data, start)
                length, kind = divmod(length_and_kind, 256)
                if length > FRAME_BYTES:
                    raise HyperframeError("The frame is too long.")
                if body + length > len(data):
                    break
                if kind == frames.DataFrame.type:  # nearly every frame, so it is spared being made an object
                    self._take_data(data[body : body + length], flags, stream_id)
                else:
                    frame, _ = Frame.parse_frame_header(memoryview(data)[start:body])
                    frame.parse_body(memoryview(data)[body : body + length])
                    self._take(frame)
                start = body + length
        except (HyperframeError, hpack.HPACKError, UnicodeDecodeError):
            self.close()
        self._unread = data[start:]

    def _take(self, frame: Frame) -> None:
        exchange = self._exchanges.get(frame.stream_id)
        match frame:
            case frames.HeadersFrame() | frames.ContinuationFrame():
                self._take_headers(frame, exchange)
            case frames.RstStreamFrame() if exchange:
                exchange.finish(ConnectionError(f"the stream was reset with code {frame.error_code}"))
            case frames.WindowUpdateFrame():
                if exchange:
                    exchange.credit += frame.window_increment
                elif not frame.stream_id:
                    self._credit += frame.window_increment
                self._resume_sending()
            case SettingsFrame() if "ACK" not in frame.flags:
                self._take_settings(frame.settings)
            case frames.PingFrame() if "ACK" not in frame.flags:
                self._write(frames.PingFrame(0, frame.opaque_data, flags=["ACK"]))
            case frames.GoAwayFrame():
                self.usable = False
                for stream_id, exchange in self._exchanges.items():
                    if stream_id > frame.last_stream_id:
                        exchange.end(ConnectionError("the server is closing the connection"))

    def _take_data(self, data: bytes, flags: int, stream_id: int) -> None:
        self._unacknowledged += len(data)
        if self._unacknowledged > WINDOW_BYTES // 2:
            self._write(frames.WindowUpdateFrame(0, self._unacknowledged))
            self._unacknowledged = 0
        if (exchange := self._exchanges.get(stream_id)) and not exchange.ended.done():
            try:
                exchange.receive(data[1 : len(data) - data[0]] if flags & PADDED else data)
            except Exception as error:  # it is for this request's caller to judge
                exchange.end(error)
            if flags & END_STREAM:
                exchange.finish()

    def _take_headers(
        self, frame: frames.HeadersFrame | frames.ContinuationFrame, exchange: _Exchange | None
    ) -> None:
        if isinstance(frame, frames.HeadersFrame):
            self._header_block, self._block_ends_stream = b"", "END_STREAM" in frame.flags
        self._header_block += frame.data
        if "END_HEADERS" in frame.flags:
            headers = self._decoder.decode(self._header_block)  # even if unwanted: the decoder has a state
            if exchange:
                exchange.headers.update(cast(list[tuple[str, str]], headers))
                if self._block_ends_stream:
                    exchange.finish()

    def _take_settings(self, settings: dict[int, int]) -> None:
        self._settings |= settings
        if (size := settings.get(SettingsFrame.HEADER_TABLE_SIZE)) is not None:
            self._encoder.header_table_size = size
        self._write(SettingsFrame(flags=["ACK"]))
        self._resume_sending()
        if not self.settled.is_set():
            self.usable = True
            self.settled.set()

    def _header_frames(self, stream_id: int, headers: Headers) -> list[Frame]:
        block = self._encoder.encode(headers.items(), huffman=False)
        first, *rest = (block[at : at + FRAME_BYTES] for at in range(0, len(block), FRAME_BYTES))
        found = [
            frames.HeadersFrame(stream_id, first),
            *(frames.ContinuationFrame(stream_id, r) for r in rest),
        ]
        found[-1].flags.add("END_HEADERS")
        return found

    def _body_frames(self, stream_id: int, exchange: _Exchange) -> list[Frame]:
        """As much as the server has room for."""
        found: list[Frame] = []
        initial = self._settings[SettingsFrame.INITIAL_WINDOW_SIZE]
        while (size := min(len(exchange.unsent), initial + exchange.credit, self._credit, FRAME_BYTES)) > 0:
            piece, exchange.unsent = exchange.unsent[:size], exchange.unsent[size:]
            exchange.credit -= size
            self._credit -= size
            flags = [] if exchange.unsent else ["END_STREAM"]
            found.append(frames.DataFrame(stream_id, bytes(piece), flags=flags))
        return found

    def _resume_sending(self) -> None:
        for stream_id, exchange in self._exchanges.items():
            if exchange.unsent and not exchange.ended.done():
                self._write(*self._body_frames(stream_id, exchange))

    def _write(self, *outgoing: Frame) -> None:
        if outgoing and not self.closed:
            self._transport.write(b"".join(frame.serialize() for frame in outgoing))


class Http2Session:
    """Opens another connection whenever those that it has are full, so no request waits for a stream."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        self._host, self._port, self._tls = host, port, tls
        self._connections: list[_Connection] = []
        self._opening: asyncio.Task[None] | None = None
        self._waiting = 0  # for that connection
        if tls:
            tls.set_alpn_protocols(["h2"])

    async def post(self, headers: Headers, body: bytes, receive: Receiver) -> Headers:
        """The reply's headers and trailers. Raises OSError, or what `receive` raised."""
        while not (connection := next((one for one in self._connections if one.has_room), None)):
            if self._opening is None or self._opening.done() or self._waiting == STREAMS_PER_CONNECTION:
                self._opening, self._waiting = asyncio.create_task(self._open()), 0
            self._waiting += 1
            await asyncio.shield(self._opening)
        return await connection.post(headers, body, receive)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    async def _open(self) -> None:
        async with asyncio.timeout(CONNECT_TIMEOUT):
            loop = asyncio.get_running_loop()
            _, connection = await loop.create_connection(_Connection, self._host, self._port, ssl=self._tls)
            self._connections = [*(one for one in self._connections if not one.closed), connection]
            await connection.settled.wait()
        if not connection.usable:
            raise NotHttp2Error
