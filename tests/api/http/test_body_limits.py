"""What large and slow bodies may cost."""

import asyncio
from contextlib import asynccontextmanager

import httpx

from tests.support.scripted_api import MAX_MODEL_LEN, serving, until

SIZE = 2**17
SMALL = b'{"prompt": "Hi"}'
LARGE = SMALL.ljust(SIZE)


@asynccontextmanager
async def stalled_upload(server):
    """All of a large body but its last byte."""
    url = httpx.URL(server.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (SIZE, LARGE[:-1]))
    yield reader
    writer.close()


async def first_with_status(http, status):
    async with asyncio.timeout(30):
        while (reply := await http.post("/v1/completions", content=LARGE)).status_code != status:
            await asyncio.sleep(0.01)
    return reply


async def test_bodies_are_bounded_together_and_ordinary_requests_still_get_in():
    limits = {"max_request_bytes": SIZE, "max_total_request_bytes": SIZE}
    async with serving(limits=limits) as server, httpx.AsyncClient(base_url=server.url) as http:
        async with stalled_upload(server):
            assert (await http.post("/v1/completions", content=SMALL)).status_code == 200
            refusal = await first_with_status(http, 429)
            assert "--max-total-request-bytes" in refusal.text and refusal.headers["retry-after"]
            assert (await http.post("/v1/completions", content=SMALL)).status_code == 200
        await first_with_status(http, 200)
        # Each takes the whole quota, so the one before must have given all of it back.
        for body, status in ((LARGE + b" ", 413), (b"x" * SIZE, 400), (LARGE, 200)):
            assert (await http.post("/v1/completions", content=body)).status_code == status


async def test_an_upload_that_stalls_is_ended():
    async with serving(limits={"max_upload_seconds": 0.05}) as server, stalled_upload(server) as reader:
        reply = await asyncio.wait_for(reader.read(), 30)
    assert reply.startswith(b"HTTP/1.1 408") and b"--max-upload-seconds" in reply


async def test_a_text_of_too_many_characters_for_the_context_is_refused_untokenised(http):
    async def complete(size, **fields):
        return await http.post("/v1/completions", json={"prompt": " " * size, **fields})

    at_limit, past = await complete(16 * MAX_MODEL_LEN), await complete(16 * MAX_MODEL_LEN + 1)
    assert "--max-chars-per-token" not in at_limit.text
    assert "maximum context length is" in past.text and "--max-chars-per-token" in past.text
    assert (await complete(16 * MAX_MODEL_LEN + 1, truncate_prompt_tokens=8)).status_code == 200


async def test_connections_that_never_finish_their_headers_are_closed_and_slow_replies_are_not():
    async with serving(limits={"max_header_seconds": 1}) as server, httpx.AsyncClient(verify=False) as http:
        server.engine.moving.clear()
        slow = asyncio.create_task(http.post(f"{server.url}/v1/completions", content=SMALL, timeout=60))
        await until(lambda: server.engine.running)
        port = httpx.URL(server.url).port
        connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(4)]
        connections[1][1].write(b"GET /live HTTP/1.1\r\nx: ")
        # After a reply: the next request's headers, and the rest of a body that was refused unread.
        for (reader, writer), length in zip(connections[2:], (0, 99), strict=True):
            writer.write(b"POST /nothing HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % length)
            await reader.readuntil(b"}}")
            writer.write(b"GET /")
        for reader, writer in connections:
            assert await asyncio.wait_for(reader.read(), 30) == b""
            writer.close()
        server.engine.moving.set()
        assert (await slow).status_code == 200
