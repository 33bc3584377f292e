"""What streaming costs the API processes, over a fake rank and the default model's tokenizer.

    python -m benchmarks.api_streaming [--chat | --grpc] [--big-prompt] [-- SERVER FLAGS]

The rank offers streams ÷ step tokens a second. An API process that falls behind sends several events
in a write, so a long step shows the highest cost. Rates and gaps need a core for each API process, rank and
client. To see what a second API process adds, run `--step-ms 0 --clients 4 -- -dp 4` with and
without `--api-server-count 2`.
"""

import argparse
import asyncio
import json
import random
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import numpy as np
import uvloop

from moeserve.v1 import inference_pb2 as pb
from tests.support.server import running_server

BIG_PROMPT_BYTES = 2**20


@dataclass
class Tally:
    finished: int = 0
    events: int = 0
    reads: int = 0
    longest_gap: float = 0.0

    def hear(self, events: int, heard_at: float | None) -> float:
        """Count one read of a stream that was last read at `heard_at`. Returns the time."""
        now = time.perf_counter()
        self.longest_gap = max(self.longest_gap, now - (heard_at or now))
        self.events += events
        self.reads += 1
        return now


class Stream(asyncio.Protocol):
    """It only counts, so that the client is cheaper than the server."""

    def __init__(self, request: bytes, tally: Tally, closed: asyncio.Future[None]) -> None:
        self._request, self._tally, self._closed = request, tally, closed
        self._heard_at = None

    def connection_made(self, transport: asyncio.Transport) -> None:
        transport.write(self._request)

    def data_received(self, data: bytes) -> None:
        if events := data.count(b"data: {"):
            self._heard_at = self._tally.hear(events, self._heard_at)
            self._tally.finished += b'"length"' in data

    def connection_lost(self, error: Exception | None) -> None:
        self._closed.set_result(None)


def request_bytes(args: argparse.Namespace, seed: int) -> bytes:
    body = {"max_tokens": args.tokens, "ignore_eos": True, "stream": True}
    if args.chat:
        path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": f"Count from {seed}."}]
    else:
        path, body["prompt"] = "/v1/completions", random.Random(seed).choices(range(20, 40_000), k=64)
    data = json.dumps(body)
    return f"POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {len(data)}\r\n\r\n{data}".encode()


def run_client(args: argparse.Namespace, port: int, index: int) -> Tally:
    tally = Tally()

    async def one(seed: int) -> None:
        loop = asyncio.get_running_loop()
        closed = loop.create_future()
        await loop.create_connection(
            lambda: Stream(request_bytes(args, seed), tally, closed), "127.0.0.1", port
        )
        await closed

    async def call(channel: grpc.aio.Channel, seed: int) -> None:
        sampling = {"max_tokens": args.tokens, "ignore_eos": True}
        request = pb.GenerateRequest(prompt=f"Count from {seed}.", sampling=sampling).SerializeToString()
        heard_at = None
        async for _ in channel.unary_stream("/moeserve.v1.Inference/GenerateStream")(request):
            heard_at = tally.hear(1, heard_at)
        tally.finished += 1

    async def every() -> None:
        seeds = range(index, args.streams, args.clients)
        if args.grpc:
            async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
                await asyncio.gather(*(call(channel, seed) for seed in seeds))
        else:
            await asyncio.gather(*map(one, seeds))

    uvloop.run(every())
    return tally


def tokenize_big_prompt(url: str) -> None:
    text = Path(json.__file__).read_text()
    body = json.dumps({"prompt": (text * (BIG_PROMPT_BYTES // len(text) + 1))[:BIG_PROMPT_BYTES]}).encode()
    start = time.perf_counter()
    with urllib.request.urlopen(f"{url}/tokenize", body) as reply:
        count = json.load(reply)["count"]
    print(f"1 MiB prompt: {count:,} tokens in {time.perf_counter() - start:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=256, help="for each stream")
    parser.add_argument("--step-ms", type=float, default=25)
    parser.add_argument("--clients", type=int, default=1, help="processes that share the streams")
    parser.add_argument("--chat", action="store_true")
    parser.add_argument("--grpc", action="store_true", help="with one connection for each client")
    parser.add_argument("--big-prompt", action="store_true", help="tokenise 1 MiB while the streams run")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    rank = {"step_seconds": args.step_ms / 1e3, "num_slots": args.streams, "max_step_tokens": 2**16}
    rank["num_pages"] = args.streams * (args.tokens // 16 + 16)

    with running_server(*args.flags, fake=rank) as server, ProcessPoolExecutor(args.clients) as pool:
        processes = [child for name, child in server.children().items() if name.startswith("API")]

        def cpu_seconds() -> np.ndarray:
            return np.sum([process.cpu_times()[:2] for process in processes], axis=0)

        start, cpu_at_start = time.perf_counter(), cpu_seconds()
        port = urlsplit(f"//{server.grpc_address}" if args.grpc else server.url).port
        clients = [pool.submit(run_client, args, port, i) for i in range(args.clients)]
        if args.big_prompt:
            time.sleep(1)
            tokenize_big_prompt(server.url)
        tallies = [client.result() for client in clients]
        seconds, cpu = time.perf_counter() - start, cpu_seconds() - cpu_at_start

    finished, tokens = sum(tally.finished for tally in tallies), args.streams * args.tokens
    if finished != args.streams:
        raise SystemExit(f"Only {finished} of {args.streams} streams finished.")
    events, reads = sum(tally.events for tally in tallies), sum(tally.reads for tally in tallies)
    print(f"{tokens / seconds:,.0f} tokens a second in {len(processes)} API processes")
    user, system = 1e6 * cpu / tokens
    print(f"{tokens / cpu.sum():,.0f} tokens for each second of their CPU time")
    print(f"{user:.1f} µs a token in the process, and {system:.1f} µs in the kernel")
    print(f"{events / tokens:.2f} events a token, {events / reads:.2f} events a read")
    print(f"longest gap in a stream: {1e3 * max(tally.longest_gap for tally in tallies):.0f} ms")


if __name__ == "__main__":
    main()
