"""Ten times the large requests take no more memory than the limits allow, in processes under a cap."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil
import pytest

from moeserve.v1 import inference_pb2 as pb
from tests.support.fake_rank import write_fake_model
from tests.support.scripted_api import serving, until
from tests.support.server import running_server

MIB = 2**20
SIZE, TOTAL = 6 * MIB, 16 * MIB
COPIES = 6  # as it came, as bytes, parsed, as text, and what the allocator keeps
CHECK, GENERATE = "/grpc.health.v1.Health/Check", "/moeserve.v1.Inference/Generate"


def peak(process):
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0])


def cap(process, spare):
    """Returns its peak so far."""
    most = process.memory_info().data + spare
    process.rlimit(psutil.RLIMIT_DATA, (most, most))
    return peak(process)


def test_large_requests_over_both_protocols(tmp_path):
    flags = ["--max-request-bytes", 8 * MIB, "--max-total-request-bytes", TOTAL]
    message = pb.GenerateRequest(prompt="a" * SIZE).SerializeToString()
    body = b'{"prompt": "%b"}' % (b"a" * SIZE)
    with (
        running_server(write_fake_model(tmp_path), *flags, fake=True) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        httpx.Client(base_url=server.url, timeout=120, verify=False) as http,
        ThreadPoolExecutor(10) as pool,
    ):
        api = server.children()["API process 0"]
        idle = cap(api, 400 * MIB)
        for count in (4, 40):
            calls = [channel.unary_unary(CHECK).future(message) for _ in range(count)]
            assert {call.code().name for call in calls} == {"RESOURCE_EXHAUSTED"}
        assert peak(api) - idle < 2 * SIZE
        for count in (4, 40):
            calls = [channel.unary_unary(GENERATE).future(message) for _ in range(count)]
            replies = pool.map(lambda _: http.post("/v1/completions", content=body), range(count // 4))
            assert {reply.status_code for reply in replies} <= {400, 429}
            assert {call.code().name for call in calls} <= {"INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"}
        assert peak(api) - idle < COPIES * TOTAL
        assert "context length" in channel.unary_unary(GENERATE).future(message).details()


def test_deeply_nested_tools_under_a_template_that_indents(tmp_path):
    template = "{{ tools | tojson(indent=4) }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with running_server(write_fake_model(tmp_path), "--chat-template", template, fake=True) as server:
        api = server.children()["API process 0"]
        idle = cap(api, 400 * MIB)
        for size in (MIB // 2, 5 * MIB):
            nested = b"[" * 100 + b"1," * (size // 2) + b"1" + b"]" * 100
            tool = b'{"function": {"name": "f", "parameters": {"examples": %b}}}' % nested
            body = b'{"messages": [{"role": "user", "content": "Hi"}], "tools": [%b]}' % tool
            reply = httpx.post(f"{server.url}/v1/chat/completions", content=body, timeout=120)
            assert reply.status_code == 400 and "less deeply" in reply.text
            assert peak(api) - idle < 8 * MIB + 20 * size


@pytest.mark.slow
def test_costly_grammars(tmp_path):
    repeats = "((c{1000}){1000}){%d}"
    grammars = [{"regex": repeats % 1000}, {"regex": repeats % 10_000}]
    grammars += [{"json": {"type": "string", "pattern": f"^{repeats % 1000}$"}}]
    grammars += [{"json": '{"type": "string", "\\u0070attern": "^%s$"}' % (repeats % 1000)}]
    grammars += [{"json": {"type": "array", "items": {"const": "c" * 1000}, "minItems": 10**5}}]
    labels = {"choice": [f"label {number}" for number in range(6000)]}  # 8 MiB a matcher
    with (
        running_server(write_fake_model(tmp_path), "--max-num-seqs", 2, fake=True) as server,
        httpx.Client(base_url=server.url, timeout=240, verify=False) as http,
    ):

        def ask(grammar, n):
            body = {"prompt": "Hi", "max_tokens": 12, "n": n, "structured_outputs": grammar}
            assert len(http.post("/v1/completions", json=body).raise_for_status().json()["choices"]) == n

        ask({"regex": "a"}, 1)
        rank = server.children()["rank 0"]
        idle = cap(rank, 400 * MIB)
        for grammar in grammars:
            ask(grammar, 4)
        assert peak(rank) - idle < 30 * MIB
        for n in (4, 40):
            ask(labels, n)
        assert peak(rank) - idle < 200 * MIB


async def test_past_the_total_for_replies_only_the_largest_ends():
    large = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "logprobs": 14}  # 4 KiB a token
    modest = large | {"max_tokens": 200}
    async with (
        serving(limits={"max_total_reply_bytes": 4 * MIB}) as server,
        httpx.AsyncClient(base_url=server.url, timeout=60, verify=False) as http,
    ):
        server.engine.tokens_per_step = 20
        server.engine.moving.clear()
        posts = asyncio.gather(
            *(http.post("/v1/completions", json=each) for each in (large | {"n": 8}, modest))
        )
        await until(lambda: len(server.engine.running) == 9)
        server.engine.moving.set()
        refused, served = await posts
        assert (refused.status_code, served.status_code) == (429, 200)
        assert "--max-total-reply-bytes" in refused.text
        # All was given back, and a stream that is read holds little.
        assert (await http.post("/v1/completions", json=large | {"max_tokens": 1000})).status_code == 200
        streamed = await http.post("/v1/completions", json=large | {"max_tokens": 1500, "stream": True})
        assert '"finish_reason":"length"' in streamed.text
