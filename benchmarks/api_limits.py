"""What large and oversized requests cost an API process, over a fake rank and the default model's tokenizer.

    python -m benchmarks.api_limits

Input past a limit should be refused in under a second, and ten times the input should cost about ten times
the time and memory. The process runs under a memory cap, and its peak is read from /proc.
"""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import httpx
import psutil

from moeserve.v1 import inference_pb2 as pb
from tests.support.server import running_server

CONTEXT = 131_072
MEMORY_CAP = 2**31  # beyond what the idle process holds
ALMOST_TOO_BIG = 32 * 2**20 - 1024
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
PROSE = "The quick brown fox jumps over the lazy dog, again and again. "

Case = tuple[str, str, dict[str, Any] | bytes]


def prose(size: int) -> str:
    return (PROSE * (size // len(PROSE) + 1))[:size]


def tools(count: int) -> list[dict[str, Any]]:
    parameters = {"type": "object", "properties": {"query": {"type": "string", "description": PROSE}}}
    return [{"function": {"name": f"tool_{i}", "parameters": parameters}} for i in range(count)]


def growing() -> Iterator[Case]:
    for scale in (1, 10):
        yield f"prompt of {40 * scale} kB", COMPLETIONS, {"prompt": prose(40_000 * scale)}
        scored = {"prompt": [777] * 1600 * scale, "echo": True, "logprobs": 20}
        yield f"scoring {1600 * scale} tokens", COMPLETIONS, scored
        yield f"{1000 * scale} messages", CHAT, {"messages": HI * 1000 * scale}
        yield f"{50 * scale} tools", CHAT, {"messages": HI, "tools": tools(50 * scale)}


def oversized() -> Iterator[Case]:
    yield "body of 33 MiB", COMPLETIONS, b" " * (33 * 2**20)
    yield "prompt of 32 MiB", COMPLETIONS, {"prompt": prose(ALMOST_TOO_BIG)}
    yield "prompt just past the context", COMPLETIONS, {"prompt": prose(6 * CONTEXT)}
    yield "one word of 32 MiB", COMPLETIONS, {"prompt": "a" * ALMOST_TOO_BIG}
    yield "32 MiB of spaces", COMPLETIONS, {"prompt": " " * ALMOST_TOO_BIG}
    yield "one word of 16 characters a token", COMPLETIONS, {"prompt": "a" * 16 * CONTEXT}
    yield (
        "32 MiB of spaces to truncate",
        COMPLETIONS,
        {"prompt": " " * ALMOST_TOO_BIG, "truncate_prompt_tokens": -1},
    )
    yield "message of 32 MiB", CHAT, {"messages": [{"role": "user", "content": prose(ALMOST_TOO_BIG)}]}
    yield "32 MiB to tokenise", "/tokenize", {"prompt": prose(ALMOST_TOO_BIG)}
    yield "32 MiB of token ids", COMPLETIONS, b'{"prompt":[%b7]}' % (b"777," * (ALMOST_TOO_BIG // 4))
    yield "32 MiB of empty lists", COMPLETIONS, b'{"prompt":[%b[]]}' % (b"[]," * (ALMOST_TOO_BIG // 3))
    yield "32 MiB of nesting", COMPLETIONS, b"[" * ALMOST_TOO_BIG
    yield "200,000 messages", CHAT, {"messages": HI * 200_000}
    yield "50,000 tools", CHAT, {"messages": HI, "tools": tools(50_000)}
    yield "500,000 stop strings", COMPLETIONS, {"prompt": "Hi", "stop": ["x"] * 500_000}
    yield "n of a billion", COMPLETIONS, {"prompt": "Hi", "n": 10**9}
    yield "schema of 30 MiB", COMPLETIONS, {"prompt": "Hi", "guided_json": {"title": prose(30 * 2**20)}}


def peak_mib(process: psutil.Process) -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024


@contextlib.contextmanager
def measured(api: psutil.Process, name: str) -> Iterator[list[str]]:
    """Prints a row, with the statuses that are put in the list."""
    Path(f"/proc/{api.pid}/clear_refs").write_text("5")  # resets the peak
    statuses: list[str] = []
    start, cpu, memory = time.perf_counter(), sum(api.cpu_times()[:4]), peak_mib(api)
    yield statuses
    seconds, cpu = time.perf_counter() - start, sum(api.cpu_times()[:4]) - cpu
    print(f"{name:40}{seconds:9.2f}{cpu:9.2f}{peak_mib(api) - memory:12.0f}  {' '.join(sorted({*statuses}))}")


def measure(http: httpx.Client, api: psutil.Process, case: Case) -> None:
    name, path, body = case
    content = body if isinstance(body, bytes) else json.dumps(body | {"max_tokens": 1}).encode()
    with measured(api, name) as statuses:
        statuses.append(str(http.post(path, content=content).status_code))


def measure_after_abandoned(http: httpx.Client, api: psutil.Process) -> None:
    for count in (4, 40):
        for _ in range(count):
            with contextlib.suppress(httpx.ReadTimeout):
                http.post(COMPLETIONS, json={"prompt": " " * 2**21}, timeout=httpx.Timeout(60, read=0.05))
        measure(
            http, api, (f"400 kB after {count} abandoned prompts", COMPLETIONS, {"prompt": prose(400_000)})
        )


def measure_grpc(address: str, api: psutil.Process) -> None:
    message = pb.GenerateRequest(prompt="a" * 30 * 2**20).SerializeToString()
    with grpc.insecure_channel(address) as channel:
        for method in ("/grpc.health.v1.Health/Check", "/moeserve.v1.Inference/Generate"):
            for count in (4, 40):
                with measured(api, f"{count} messages of 30 MiB to {method.rpartition('/')[2]}") as statuses:
                    calls = [channel.unary_unary(method).future(message) for _ in range(count)]
                    statuses += [call.code().name for call in calls]


def main() -> None:
    rank = {"max_model_len": CONTEXT, "num_pages": CONTEXT // 8, "max_step_tokens": CONTEXT}
    with running_server(fake=rank) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        api = server.children()["API process 0"]
        cap = api.memory_info().data + MEMORY_CAP
        api.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        print(f"{'request':40}{'wall s':>9}{'CPU s':>9}{'added MiB':>12}  status")
        for cases in (growing(), oversized()):
            for case in cases:
                measure(http, api, case)
        measure_after_abandoned(http, api)
        measure_grpc(server.grpc_address, api)


if __name__ == "__main__":
    main()
