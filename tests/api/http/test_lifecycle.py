"""Loading, overload, callers that leave or stop reading, and draining."""

import asyncio
import json
import logging
import socket

import httpx
import pytest

from moeserve.api import listener
from tests.support.scripted_api import MAX_MODEL_LEN, serving, until

HI = {"prompt": "Hi"}
ENDLESS = {"prompt": "Hi", "ignore_eos": True, "max_tokens": MAX_MODEL_LEN - 2}


async def probes(http):
    return [(await http.get(path)).status_code for path in ("/live", "/health", "/ready", "/metrics")]


async def send_raw(server, path, body):
    """A caller with a small receive buffer that reads only when told to."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    reader, writer = await asyncio.open_connection(sock=connection)
    data = json.dumps(body).encode()
    writer.write(b"POST %b HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(data), data))
    return reader, writer


async def test_the_probes_follow_the_engine():
    async with serving(loaded=False) as server, httpx.AsyncClient(base_url=server.url) as http:
        assert await probes(http) == [200, 503, 503, 200]
        assert (await http.post("/v1/completions", json=HI)).status_code == 503
        server.engine.loaded.set()
        await server.loading
        assert await probes(http) == [200, 200, 200, 200]
        server.engine.healthy = False
        assert await probes(http) == [503, 503, 503, 200]
        assert (await http.post("/v1/completions", json=HI)).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
async def test_a_caller_that_leaves_frees_every_sequence(stream, queued):
    api = {"allowed_origins": ["*"]}
    async with serving(api=api, limits={"max_num_queued_reqs": 3, "max_num_queued_tokens": 6}) as server:
        engine = server.engine
        engine.moving.clear()
        _, writer = await send_raw(server, "/v1/completions", {**ENDLESS, "n": 3, "stream": stream})
        await until(lambda: len(engine.running) == 3)
        if not queued:
            engine.moving.set()
            await asyncio.sleep(0)
            engine.moving.clear()
        writer.close()
        await until(lambda: not engine.running)
        engine.moving.set()
        async with httpx.AsyncClient(base_url=server.url) as http:
            assert (await http.post("/v1/completions", json={**HI, "n": 3})).status_code == 200
            assert 'finished_reason="abort",model_name="m"} 3.0' in (await http.get("/metrics")).text


@pytest.mark.parametrize("limit", [{"max_num_queued_reqs": 2}, {"max_num_queued_tokens": 4}])
async def test_a_full_queue_answers_429_until_it_has_room(limit):
    async with serving(limits=limit) as server, httpx.AsyncClient(base_url=server.url) as http:
        server.engine.moving.clear()
        accepted = asyncio.create_task(http.post("/v1/completions", json={**HI, "n": 2}))
        await until(lambda: server.engine.running)
        refused = await http.post("/v1/completions", json=HI)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (await http.post("/v1/completions", json={**HI, "n": 3})).status_code == 400  # it never will
        server.engine.moving.set()
        assert (await accepted).status_code == 200
        assert (await http.post("/v1/completions", json={**HI, "n": 2})).status_code == 200


async def test_a_stream_that_is_not_read_is_ended(server, http):
    reader, writer = await send_raw(
        server, "/v1/completions", {**ENDLESS, "n": 16, "logprobs": 20, "stream": True}
    )
    await until(lambda: server.engine.submitted and not server.engine.running)
    assert (await http.post("/v1/completions", json=HI)).json()["choices"][0]["text"] == "Hello."
    *_, error, done, _ = (await reader.read()).split(b"\n\n")
    assert b"--max-unread-bytes" in error and done == b"data: [DONE]"
    writer.close()


async def test_headers_that_never_end_are_refused(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(server.url).port)
    writer.write(b"GET /version HTTP/1.1\r\nx: ".ljust(2**16 + 1, b"a"))
    assert (await reader.read()).startswith(b"HTTP/1.1 400")
    writer.close()


async def test_draining_finishes_open_streams_and_refuses_new_ones(server, http):
    server.engine.moving.clear()
    streams = [
        asyncio.create_task(http.post("/v1/completions", json={**HI, "stream": True})) for _ in range(6)
    ]
    await until(lambda: len(server.engine.running) == 6)
    draining = asyncio.create_task(server.frontend.drain(600))
    assert await probes(http) == [200, 200, 503, 200]
    assert (await http.post("/v1/completions", json=HI)).status_code == 503
    server.engine.moving.set()
    await asyncio.wait_for(draining, 60)
    assert all('"finish_reason":"stop"' in reply.text for reply in await asyncio.gather(*streams))


async def test_what_outlasts_the_drain_gets_an_error(server, http):
    server.engine.moving.clear()
    calls = [
        asyncio.create_task(http.post("/v1/completions", json={**HI, "stream": s})) for s in (False, True)
    ]
    await until(lambda: len(server.engine.running) == 2)
    await server.frontend.drain(0.01)
    whole, streamed = await asyncio.gather(*calls)
    assert whole.status_code == 503 and '"code":503' in streamed.text


async def test_an_output_that_cannot_be_handled_fails_only_its_request(server, http):
    server.engine.moving.clear()
    server.engine.reply = [-1]
    calls = [asyncio.create_task(http.post("/v1/completions", json=HI))]
    await until(lambda: server.engine.running)
    server.engine.reply = "Fine."
    calls.append(asyncio.create_task(http.post("/v1/completions", json=HI)))
    await until(lambda: len(server.engine.running) == 2)
    server.engine.moving.set()
    broken, other = await asyncio.gather(*calls)
    assert (broken.status_code, other.json()["choices"][0]["text"]) == (500, "Fine.")


async def test_the_log_has_request_ids_and_neither_prompts_nor_keys(caplog):
    caplog.set_level(logging.DEBUG, "moeserve")
    headers = {"authorization": "Bearer k3y", "x-request-id": "mine"}
    async with (
        serving(api={"api_key": ["k3y"], "enable_log_requests": True}) as server,
        httpx.AsyncClient(base_url=server.url, headers=headers) as http,
    ):
        await http.post("/v1/completions", json={"prompt": "private"})
        server.engine.fail_after = 1
        await http.post("/v1/completions", json={"prompt": "private"})
    assert [record.request_id for record in caplog.records] == ["mine", "mine"]
    assert "private" not in caplog.text and "k3y" not in caplog.text and "Hello" not in caplog.text


@pytest.mark.slow
async def test_a_caller_that_never_reads_is_disconnected(monkeypatch):
    monkeypatch.setattr(listener, "UNREAD_SECONDS", 1)
    size = 2**17
    async with serving(limits={"max_request_bytes": size, "max_total_request_bytes": size}) as server:
        body = {**ENDLESS, "n": 16, "logprobs": 20, "stream": True, "padding": " " * (size * 2 // 3)}
        _, writer = await send_raw(server, "/v1/completions", body)
        writer.transport.pause_reading()
        await until(lambda: server.engine.submitted)
        async with httpx.AsyncClient(base_url=server.url, timeout=60) as http, asyncio.timeout(60):
            assert (await http.post("/v1/completions", json=body | {"n": 0})).status_code == 429
            while (await http.post("/v1/completions", json=body | {"n": 0})).status_code == 429:
                await asyncio.sleep(0.1)
        writer.close()
