"""gRPC calls written frame by frame, for what no real client would send."""

import asyncio
import struct

import hpack
from hyperframe import frame

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame.SettingsFrame(0).serialize()


def headers(method, extra=()):
    fields = [(":method", "POST"), (":scheme", "http"), (":path", method), (":authority", "server")]
    fields += [("content-type", "application/grpc"), ("te", "trailers"), *extra]
    return hpack.Encoder().encode(fields)


def call_start(method, size, extra=()):
    """Up to the first byte of a message of this size."""
    head = frame.HeadersFrame(1, headers(method, extra), flags=["END_HEADERS"])
    return PREFACE + head.serialize() + frame.DataFrame(1, struct.pack(">BI", 0, size)).serialize()


async def connect(address, data):
    host, port = address.split(":")
    reader, writer = await asyncio.open_connection(host, int(port))
    writer.write(data)
    return reader, writer


async def next_frame(reader):
    received, length = frame.Frame.parse_frame_header(memoryview(await reader.readexactly(9)))
    received.parse_body(memoryview(await reader.readexactly(length)))
    return received


async def trailers(reader):
    decoder = hpack.Decoder()
    while True:
        received = await next_frame(reader)
        if isinstance(received, frame.HeadersFrame) and "grpc-status" in (
            found := dict(decoder.decode(received.data))
        ):
            return found


async def upload(reader, writer, size):
    """Send so many more bytes of the message, as flow control lets them through."""
    windows = {0: 65_535 - 5, 1: 65_535 - 5}
    while size:
        if step := min(size, 2**14, *windows.values()):
            writer.write(frame.DataFrame(1, bytes(step)).serialize())
            size, windows = size - step, {stream: left - step for stream, left in windows.items()}
        elif isinstance(received := await next_frame(reader), frame.WindowUpdateFrame):
            windows[received.stream_id] += received.window_increment
