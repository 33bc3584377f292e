"""Overload a server for a while, with disconnects, bad requests and slow readers among the good ones.

    python benchmarks/soak.py --seconds 1200 --streams 128 -- moeserve serve MODEL --max-num-seqs 64

It starts the command on free ports, and calls it over HTTP and gRPC. Beside that load, each of the hard
inputs in soak_inputs.py is sent again and again. It passes if every request ends as it should, no page
leaks, memory stays level after warm-up, and a last SIGTERM under load loses nothing. The model needs a
chat template that takes tools.
"""

import argparse
import asyncio
import contextlib
import json
import random
import re
import resource
import socket
import subprocess
import sys
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop
from soak_inputs import HardInputs

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub

TOKEN_IDS = range(10, 250)
WARM_UP_SHARE = 0.25
BEHAVIOURS = {"stream": 55, "whole": 10, "slow reader": 10, "hang up": 15, "bad": 10}
GRPC_SHARE = 0.3
FAULTS = (aiohttp.ClientError, grpc.RpcError, OSError, AssertionError, LookupError, ValueError)
BAD_FIELDS: list[dict[str, Any]] = [
    {"prompt": [7, 10**9]},
    {"prompt": [7, -4]},
    {"prompt": []},
    {"prompt": {"a": 1}},
    {"temperature": -1},
    {"top_p": float("nan")},
    {"max_tokens": 10**12},
    {"n": 10**6},
    {"logprobs": 10**6},
    {"logit_bias": {"-1": 5}},
    {"return_hidden_states": True},
    {"return_routed_experts": True},
]
BAD_GRPC_FIELDS: list[dict[str, Any]] = [{"prompt": [7, 10**9]}, {"top_p": float("nan")}, {"n": 10**6}]
IDLE_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")


class Soak:
    def __init__(
        self, options: argparse.Namespace, session: aiohttp.ClientSession, channel: grpc.aio.Channel
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.problems: Counter[str] = Counter()
        self.terminated = False
        self._options = options
        self._session = session
        self._stub = InferenceStub(channel)
        self._random = random.Random(options.seed)
        self._stems = [self._random.choices(TOKEN_IDS, k=options.input_len // 2) for _ in range(8)]

    async def keep_busy(self, until: float) -> None:
        while time.monotonic() < until and not self.terminated:
            [behaviour] = self._random.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()))
            await self._note(behaviour, self._behave(behaviour))

    async def keep_sending(self, kind: Callable[[], Awaitable[str]], until: float) -> None:
        async def send() -> str:
            return f"{kind.__name__}: {await asyncio.wait_for(kind(), self._options.request_timeout)}"

        await self._note(kind.__name__, send())
        while time.monotonic() + (pause := self._random.uniform(0, 2 * self._options.pause)) < until:
            await asyncio.sleep(pause)
            await self._note(kind.__name__, send())

    async def _note(self, name: str, request: Awaitable[str]) -> None:
        try:
            self.outcomes[await request] += 1
        except FAULTS as error:
            self.problems[f"{name}: {type(error).__name__} {error}"[:300]] += 1

    async def canary(self) -> list[int]:
        """A greedy reply, alone and from a cold cache."""
        body = {"prompt": self._stems[0], "max_tokens": 16, "temperature": 0, "ignore_eos": True}
        body |= {"cache_salt": uuid.uuid4().hex, "return_token_ids": True}
        async with self._session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["choices"][0]["token_ids"]

    async def metrics(self, *names: str) -> list[float]:
        async with self._session.get("/metrics", raise_for_status=True) as response:
            text = await response.text()
        found = [re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE) for name in names]
        assert all(found), f"/metrics lacks one of {names}"
        return [sum(map(float, values)) for values in found]

    async def _behave(self, behaviour: str) -> str:
        body = self._draw_request(stream=behaviour != "whole" and self._random.random() < 0.95)
        over_grpc = self._random.random() < GRPC_SHARE
        send, bad_fields = (self._call, BAD_GRPC_FIELDS) if over_grpc else (self._send, BAD_FIELDS)
        if behaviour == "bad":
            return await send(body | self._random.choice(bad_fields), behaviour)
        if behaviour == "hang up":  # while it is queued, between chunks of its prompt, or decoding
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(send(body, "stream"), 10 ** self._random.uniform(-3, 0.7))
            return "hung up"
        return await send(body | ({"logprobs": 5} if behaviour == "slow reader" else {}), behaviour)

    def _draw_request(self, stream: bool) -> dict[str, Any]:
        draw, options = self._random, self._options
        stem = draw.choice(self._stems) if draw.random() < 0.5 else []
        return {
            "prompt": stem + draw.choices(TOKEN_IDS, k=draw.randint(1, options.input_len - len(stem))),
            "max_tokens": draw.randint(1, options.output_len),
            "n": draw.choice([1] * 9 + [3]),
            "temperature": draw.choice([0, 0.7, 1]),
            "top_p": draw.choice([1, 0.9]),
            "frequency_penalty": draw.choice([0, 0, 0, 0.5]),
            "ignore_eos": True,
            "stream": stream,
            **({"stream_options": {"include_usage": True}} if stream else {}),
        }

    async def _send(self, body: dict[str, Any], behaviour: str) -> str:
        async with self._session.post("/v1/completions", json=body) as response:
            if response.status == 503 and self.terminated:
                return "refused while draining"
            if response.status == 429:
                await asyncio.sleep(float(response.headers["Retry-After"]))
                return "told to retry"
            assert response.status == (400 if behaviour == "bad" else 200), f"HTTP {response.status}"
            if behaviour == "bad":
                return "refused as bad"
            if behaviour == "slow reader":
                await asyncio.sleep(self._random.uniform(0, 3))
            _check_reply(body, await response.read())
        return f"finished ({behaviour})"

    async def _call(self, body: dict[str, Any], behaviour: str) -> str:
        """The same request over gRPC."""
        sampling = {name: value for name, value in body.items() if not name.startswith(("prompt", "stream"))}
        request = pb.GenerateRequest(token_ids={"ids": body["prompt"]}, sampling=sampling)
        method = self._stub.GenerateStream if body["stream"] else self._stub.Generate
        call = method(request, timeout=self._options.request_timeout)
        try:
            if behaviour == "slow reader":
                await asyncio.sleep(self._random.uniform(0, 3))
            messages = [message async for message in call] if body["stream"] else [await call]
        except grpc.aio.AioRpcError as error:
            if (
                error.code() == grpc.StatusCode.UNAVAILABLE
                and self.terminated
                and "shutting down" in error.details()
            ):
                return "refused while draining"
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "queue is full" in error.details():
                await asyncio.sleep(1)
                return "told to retry"
            assert behaviour == "bad" and error.code() == grpc.StatusCode.INVALID_ARGUMENT, error.details()
            return "refused as bad (gRPC)"
        finally:
            call.cancel()
        assert behaviour != "bad", "a bad call was answered"
        choices = [message.delta for message in messages] if body["stream"] else messages[0].choices
        assert messages[-1].usage.completion_tokens == body["n"] * body["max_tokens"], "tokens are missing"
        assert sum(choice.HasField("finish") for choice in choices) == body["n"], (
            "a choice did not finish once"
        )
        return f"finished ({behaviour}, gRPC)"


def _check_reply(body: dict[str, Any], data: bytes) -> None:
    events = [data]
    if body["stream"]:
        *events, last = [
            line.removeprefix(b"data: ") for line in data.splitlines() if line.startswith(b"data")
        ]
        assert last == b"[DONE]", "the stream broke off"
    assert "error" not in (final := json.loads(events[-1])), final["error"]["message"]
    assert final["usage"]["completion_tokens"] == body["n"] * body["max_tokens"], "tokens are missing"
    assert len(re.findall(rb'"finish_reason": ?"length"', data)) == body["n"], "a choice did not finish once"


async def _sample_memory(server: psutil.Process, samples: list[float], every_seconds: float) -> None:
    while True:
        total = 0
        for process in (server, *server.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        samples.append(total / 1e6)
        await asyncio.sleep(every_seconds)


async def _wait_until_ready(session: aiohttp.ClientSession, server: psutil.Popen) -> None:
    while server.poll() is None:
        with contextlib.suppress(aiohttp.ClientError):
            async with session.get("/ready", raise_for_status=True):
                return
        await asyncio.sleep(0.2)
    sys.exit("The server ended before it was ready.")


async def _overload(
    soak: Soak, hard: HardInputs, server: psutil.Popen, options: argparse.Namespace
) -> dict[str, float]:
    """Returns the memory in MB after warm-up and at the end.

    Each is the least of a few samples: a large request makes a peak, and a leak raises the floor.
    """
    await asyncio.gather(*(soak.keep_sending(kind, until=0) for kind in hard.kinds()))
    samples: list[float] = []
    until = time.monotonic() + options.seconds
    clients = asyncio.gather(
        *(soak.keep_busy(until) for _ in range(options.streams)),
        *(soak.keep_sending(kind, until) for kind in hard.kinds()),
    )
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(_sample_memory(server, samples, options.seconds / 200), options.seconds)
    await clients
    steady = samples[int(len(samples) * WARM_UP_SHARE) :]
    window = max(len(steady) // 4, 1)
    return {"warm": min(steady[:window]), "end": min(steady[-window:])}


async def _settle(soak: Soak) -> list[float]:
    """The gauges, once the last aborts have had time to arrive."""
    for _ in range(100):
        if not any(gauges := await soak.metrics(*IDLE_GAUGES)):
            break
        await asyncio.sleep(0.1)
    return gauges


async def _terminate_under_load(soak: Soak, server: psutil.Popen, streams: int) -> int:
    clients = asyncio.gather(*(soak.keep_busy(float("inf")) for _ in range(streams)))
    await asyncio.sleep(1)
    soak.terminated = True
    server.terminate()
    await clients
    return await asyncio.to_thread(server.wait, 120)


async def run(options: argparse.Namespace, server: psutil.Popen, ports: list[int]) -> dict[str, Any]:
    async with (
        grpc.aio.insecure_channel(
            f"127.0.0.1:{ports[1]}", [("grpc.max_receive_message_length", -1)]
        ) as channel,
        aiohttp.ClientSession(
            f"http://127.0.0.1:{ports[0]}",
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=options.request_timeout),
            read_bufsize=1024,  # so that a slow reader's backlog stays with the server
        ) as session,
    ):
        await _wait_until_ready(session, server)
        soak = Soak(options, session, channel)
        hard = HardInputs(session, channel, ports, options.header_seconds, options.seed)
        before = await soak.canary()
        memory = await _overload(soak, hard, server, options)
        gauges = await _settle(soak)
        preemptions, tokens = await soak.metrics("vllm:num_preemptions_total", "vllm:generation_tokens_total")
        checks = {
            "nothing is held when idle": not any(gauges),
            "the same greedy reply as before": await soak.canary() == before,
            "memory is level": memory["end"] - memory["warm"] < options.max_growth_mb,
            "SIGTERM gives exit code 0": await _terminate_under_load(soak, server, options.streams) == 0,
            "every request ended properly": not soak.problems and "finished (stream)" in soak.outcomes,
        }
    counts = {"outcomes": soak.outcomes, "problems": soak.problems, "preemptions": preemptions}
    return {"checks": checks, **counts, "generated_tokens": tokens, "memory_mb": memory}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--streams", type=int, default=128, help="twice --max-num-seqs is twice capacity")
    parser.add_argument("--input-len", type=int, default=512, help="the longest prompt")
    parser.add_argument("--output-len", type=int, default=128, help="the longest reply")
    parser.add_argument("--request-timeout", type=float, default=300, help="longer than this is a hang")
    parser.add_argument("--pause", type=float, default=5, help="mean seconds between hard inputs of one kind")
    parser.add_argument("--header-seconds", type=float, default=30, help="the server's --max-header-seconds")
    parser.add_argument("--max-growth-mb", type=float, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("command", nargs="+", help="starts the server")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**16), most_files))
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [first.getsockname()[1], second.getsockname()[1]]
    command = [*options.command, "--host=127.0.0.1", f"--port={ports[0]}", f"--grpc-port={ports[1]}"]
    command.append(f"--max-header-seconds={options.header_seconds}")
    with psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as server:
        try:
            report = uvloop.run(run(options, server, ports))
        finally:
            if server.poll() is None:
                server.kill()
    print(json.dumps(report, indent=2))
    return 0 if all(report["checks"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
