"""What large, slow and unfinished calls may cost."""

import asyncio
import logging
import socket
import struct

import grpc
import httpx
import pytest
import uvloop
from grpc_health.v1 import health_pb2
from hyperframe import frame

from moeserve.api.grpc.server import start_grpc
from moeserve.v1 import inference_pb2 as pb
from tests.support import raw_grpc
from tests.support.scripted_api import serving, until

SIZE = 2**18
GENERATE, CHECK = "/moeserve.v1.Inference/Generate", "/grpc.health.v1.Health/Check"
PLAIN = pb.GenerateRequest(prompt="a")
LARGE = pb.GenerateRequest(prompt="a" * (SIZE - 16), truncate_prompt_tokens=8)
LARGE_BODY = b'{"prompt": "Hi"}'.ljust(SIZE)
ONE_AT_A_TIME = {"max_request_bytes": SIZE, "max_total_request_bytes": SIZE}


@pytest.mark.parametrize(
    ("method", "size", "key", "status"),
    [
        (CHECK, 1025, "", grpc.StatusCode.RESOURCE_EXHAUSTED),
        (GENERATE, 2**20, "", grpc.StatusCode.UNAUTHENTICATED),
        (GENERATE, 2**25 + 1, "k", grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
)
async def test_a_message_is_refused_before_any_of_it_is_sent(start, method, size, key, status):
    server = await start(api={"api_key": ["k"]})
    reader, writer = await raw_grpc.connect(
        server.address, raw_grpc.call_start(method, size, [("x-api-key", key)])
    )
    assert int((await raw_grpc.trailers(reader))["grpc-status"]) == status.value[0]
    writer.close()


async def test_both_protocols_share_one_total_and_ordinary_calls_still_get_in(start, refused):
    server = await start(limits=ONE_AT_A_TIME)

    async def http_gets(status):
        async with httpx.AsyncClient(verify=False) as http, asyncio.timeout(30):
            while (await http.post(f"{server.url}/v1/completions", content=LARGE_BODY)).status_code != status:
                await asyncio.sleep(0.01)

    reader, writer = await raw_grpc.connect(server.address, raw_grpc.call_start(GENERATE, SIZE))
    await http_gets(200)  # a promise holds nothing
    await raw_grpc.upload(reader, writer, SIZE // 2)
    await http_gets(429)
    await refused(server.native.Generate(LARGE), "RESOURCE_EXHAUSTED", "--max-total-request-bytes")
    assert (await server.native.Generate(PLAIN)).choices
    writer.close()
    await http_gets(200)

    server.engine.moving.clear()
    holding = asyncio.create_task(http_gets(200))
    await until(lambda: server.engine.running)
    await refused(server.native.Generate(LARGE), "RESOURCE_EXHAUSTED", "--max-total-request-bytes")
    server.engine.moving.set()
    await holding
    assert (await server.native.Generate(LARGE)).usage.prompt_tokens == 8


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
async def test_a_compressed_message_counts_at_its_full_size(start, refused, compression):
    server = await start(limits=ONE_AT_A_TIME)
    assert (await server.native.Generate(LARGE, compression=compression)).usage.prompt_tokens == 8
    past = pb.GenerateRequest(prompt="a" * SIZE)
    await refused(
        server.native.Generate(past, compression=compression), "RESOURCE_EXHAUSTED", "--max-request-bytes"
    )
    probe = health_pb2.HealthCheckRequest(service="a" * SIZE)
    await refused(server.health.Check(probe, compression=compression), "RESOURCE_EXHAUSTED", "probe")


async def test_the_json_texts_of_a_call_share_one_limit(start, refused):
    server = await start(limits={"max_json_items": 50})
    tools = [{"name": name, "parameters_json": '{"enum": [%s[]]}' % ("[]," * 30)} for name in "ab"]
    one, both = (
        pb.GenerateRequest(chat={"messages": [{"role": "user"}], "tools": tools[:n]}) for n in (1, 2)
    )
    assert (await server.native.Generate(one)).choices
    await refused(server.native.Generate(both), "INVALID_ARGUMENT", "--max-json-items")


async def test_a_message_that_stalls_is_ended(start):
    server = await start(limits={"max_upload_seconds": 0.05})
    reader, writer = await raw_grpc.connect(server.address, raw_grpc.call_start(CHECK, 10))
    assert "--max-upload-seconds" in (await raw_grpc.trailers(reader))["grpc-message"]
    writer.close()


async def test_connections_that_never_finish_their_headers_are_closed_and_quiet_calls_are_not(start):
    server = await start(limits={"max_header_seconds": 1})
    server.engine.moving.clear()
    quiet = server.native.Generate(PLAIN, wait_for_ready=True)
    await until(lambda: server.engine.running)
    head = frame.HeadersFrame(1, raw_grpc.headers(GENERATE)).serialize()
    starts = [b"", raw_grpc.PREFACE[:9], raw_grpc.PREFACE + head[:20], raw_grpc.PREFACE + head]
    for reader, writer in [await raw_grpc.connect(server.address, data) for data in starts]:
        await asyncio.wait_for(reader.read(), 30)
        writer.close()
    server.engine.moving.set()
    assert (await quiet).choices[0].text == "Hello."


async def test_frames_may_be_cut_anywhere(server):
    message, block = PLAIN.SerializeToString(), raw_grpc.headers(GENERATE, [("x-moeserve-upload", "forged")])
    frames = [frame.HeadersFrame(1, block[:7]), frame.ContinuationFrame(1, block[7:], flags=["END_HEADERS"])]
    frames += [frame.DataFrame(1, bytes([byte])) for byte in struct.pack(">BI", 0, len(message)) + message]
    frames += [frame.DataFrame(1, flags=["END_STREAM"])]
    reader, writer = await raw_grpc.connect(server.address, b"")
    for byte in raw_grpc.PREFACE + b"".join(each.serialize() for each in frames):
        writer.write(bytes([byte]))
        await asyncio.sleep(0)
    assert (await raw_grpc.trailers(reader))["grpc-status"] == "0"
    writer.close()


async def test_each_refusal_is_logged_without_the_callers_text(server, refused, caplog):
    caplog.set_level(logging.INFO, "moeserve")
    await refused(server.native.Generate(pb.GenerateRequest(prompt="private", model="private")), "NOT_FOUND")
    await refused(
        server.native.Generate(PLAIN, metadata=[("origin", "https://private")]), "PERMISSION_DENIED"
    )
    await refused(server.channel.unary_unary("/private/private")(b""), "UNIMPLEMENTED")
    assert [(record.status, record.route, record.field) for record in caplog.records] == [
        ("NOT_FOUND", GENERATE, "model"),
        ("PERMISSION_DENIED", GENERATE, "Origin"),
        ("UNIMPLEMENTED", "an unknown method", None),
    ]
    assert "private" not in caplog.text


def test_the_first_bytes_of_a_connection_are_kept_under_uvloop():
    async def run():
        async with serving() as server:
            listener = await start_grpc(server.frontend)
            with socket.create_connection(("127.0.0.1", listener.port)) as early:
                early.sendall(raw_grpc.call_start(CHECK, 0))  # before the server has accepted it
                reader, writer = await asyncio.open_connection(sock=early.dup())
            assert (await raw_grpc.trailers(reader))["grpc-status"] == "0"
            writer.close()
            await listener.stop(0)

    uvloop.run(run())
