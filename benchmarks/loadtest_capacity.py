"""How many chunks the load tester reads per second of its own CPU time, and what a token costs in memory.

    python benchmarks/loadtest_capacity.py [--streams 2000] [--tokens 200] [--processes 1] [--backend openai]

A minimal server, in a process of its own, waits until every stream is open. It then writes one chunk to each
stream in turn, at `--rate` chunks a second in all. A rate that the client keeps up with is its worst case,
because every chunk is then a read of its own.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import uvloop

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1 import inference_pb2_grpc

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
MODELS = b'HTTP/1.1 200 OK\r\ncontent-length: 21\r\n\r\n{"data":[{"id":"m"}]}'
CLIENT = "import sys; from moeserve_loadtest.cli.main import main; sys.exit(main(sys.argv[1:]))"


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def event(**fields: object) -> bytes:
    """As long as a real server's."""
    head = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 1_800_000_000, "model": "m"}
    return chunk(b"data: %s\n\n" % json.dumps(head | fields).encode())


def token(chat: bool, finish: str | None = None) -> bytes:
    text = {"delta": {"content": " word"}} if chat else {"text": " word"}
    return event(choices=[{"index": 0, **text, "logprobs": None, "finish_reason": finish}])


def ending(chat: bool, prompt_tokens: int, tokens: int) -> bytes:
    usage = event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": tokens})
    return token(chat, "length") + usage + chunk(b"data: [DONE]\n\n") + chunk(b"")


async def serve_http(listener: socket.socket, args: argparse.Namespace) -> None:
    chat, waiting = args.backend == "openai-chat", list[asyncio.StreamWriter]()

    async def stream_all(writers: list[asyncio.StreamWriter], tokens: int) -> None:
        start, middle, last, written = time.perf_counter(), token(chat), ending(chat, 16, tokens), 0
        for step in range(1, tokens + 1):
            for writer in writers:
                writer.write(middle if step < tokens else last)
                written += 1
                if written % 100 == 0:
                    await asyncio.sleep(start + written / args.rate - time.perf_counter())

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            headers = (await reader.readuntil(b"\r\n\r\n")).lower()
            if line.startswith(b"GET"):
                writer.write(MODELS)
                continue
            body = json.loads(await reader.readexactly(int(headers.split(b"content-length:")[1].split()[0])))
            tokens = body.get("max_tokens") or body["max_completion_tokens"]
            writer.write(HEAD)
            if tokens == 1:
                prompt = body["messages"][0]["content"] if chat else body["prompt"]
                writer.write(ending(chat, len(prompt.split()), 1))
                continue
            waiting.append(writer)
            if len(waiting) == args.streams:
                await stream_all([waiting.pop() for _ in range(args.streams)], tokens)

    await (await asyncio.start_server(connection, sock=listener, backlog=args.streams)).serve_forever()


async def serve_grpc(listener: socket.socket, args: argparse.Namespace) -> None:
    all_open = asyncio.Barrier(args.streams)

    class Service(inference_pb2_grpc.InferenceServicer):
        async def GetModelInfo(self, request: object, context: object) -> pb.GetModelInfoResponse:
            return pb.GetModelInfoResponse(names=["m"])

        async def GenerateStream(
            self, request: pb.GenerateRequest, context: grpc.aio.ServicerContext
        ) -> None:
            tokens, reply = request.sampling.max_tokens, pb.GenerateStreamResponse()
            reply.delta.text, reply.delta.token_ids[:] = " word", [1000]
            if tokens > 1:
                await all_open.wait()
            start = time.perf_counter()
            for step in range(1, tokens):
                await context.write(reply)
                await asyncio.sleep(start + step * args.streams / args.rate - time.perf_counter())
            reply.delta.finish.reason = pb.FINISH_REASON_LENGTH
            reply.usage.prompt_tokens, reply.usage.completion_tokens = len(request.prompt.split()), tokens
            await context.write(reply)

    backlog = [
        ("grpc.server.max_pending_requests", 1 << 20),
        ("grpc.server.max_pending_requests_hard_limit", 1 << 20),
    ]
    server = grpc.aio.server(options=backlog)
    inference_pb2_grpc.add_InferenceServicer_to_server(Service(), server)
    server.add_insecure_port(f"127.0.0.1:{listener.getsockname()[1]}")
    await server.start()
    await server.wait_for_termination()


def measure(port: int, args: argparse.Namespace, tokens: int) -> tuple[dict, float, int]:
    """The result, and the client's CPU seconds and peak bytes of memory."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        flags = f"serve --port {port} --backend {args.backend} --num-prompts {args.streams} --input-len 16"
        flags += f" --output-len {tokens} --processes {args.processes} --metrics-url none --no-progress"
        flags += " --ready-check-timeout-sec 60"
        command = [sys.executable, "-c", CLIENT, *flags.split(), "--result-filename", str(path)]
        _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        return json.loads(path.read_text()), usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rate", type=float, default=30_000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--backend", choices=("openai", "openai-chat", "grpc"), default="openai")
    args = parser.parse_args()
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65_536), hard))
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # gRPC binds the port again for itself
    listener.bind(("127.0.0.1", 0))
    server = serve_grpc if args.backend == "grpc" else serve_http
    context = multiprocessing.get_context("fork")
    context.Process(target=lambda: uvloop.run(server(listener, args)), daemon=True).start()

    # A run of two tokens a stream gives the cost of starting, which is taken off.
    _, idle_cpu, idle_memory = measure(listener.getsockname()[1], args, 2)
    result, cpu, memory = measure(listener.getsockname()[1], args, args.tokens)
    chunks = args.streams * (args.tokens - 2)
    print(f"Streams open at once:   {result['max_concurrent_requests']:,} ({result['failed']} failed)")
    print(f"Peak chunks a second:   {result['max_output_tokens_per_s']:,.0f} ({args.rate:,.0f} offered)")
    print(f"Chunks a CPU-second:    {chunks / (cpu - idle_cpu):,.0f}")
    print(f"Peak memory:            {memory / 2**20:,.0f} MiB")
    print(f"Bytes for each token:   {(memory - idle_memory) / chunks:,.0f}")


if __name__ == "__main__":
    main()
