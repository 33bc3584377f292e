"""What large and oversized requests cost an API process, over a fake rank and the default model's tokenizer.

    python -m benchmarks.api_limits

Input past a limit should be refused in under a second, and ten times the input should cost about ten times
the time and memory. The process runs under a memory cap, and its peak is read from /proc.
"""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.support.server import running_server

CONTEXT = 131_072
MEMORY_CAP = 2**30  # beyond what the idle process holds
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


def measure(http: httpx.Client, api: psutil.Process, case: Case) -> None:
    name, path, body = case
    content = body if isinstance(body, bytes) else json.dumps(body | {"max_tokens": 1}).encode()
    Path(f"/proc/{api.pid}/clear_refs").write_text("5")  # resets the peak
    start, cpu, memory = time.perf_counter(), sum(api.cpu_times()[:2]), peak_mib(api)
    status = http.post(path, content=content).status_code
    seconds, cpu = time.perf_counter() - start, sum(api.cpu_times()[:2]) - cpu
    print(f"{name:36}{status:7}{seconds:9.2f}{cpu:9.2f}{peak_mib(api) - memory:12.0f}")


def main() -> None:
    rank = {"max_model_len": CONTEXT, "num_pages": CONTEXT // 8, "max_step_tokens": CONTEXT}
    with running_server(fake=rank) as server, httpx.Client(base_url=server.url, timeout=120) as http:
        api = server.children()["API process 0"]
        cap = api.memory_info().data + MEMORY_CAP
        api.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        print(f"{'request':36}{'status':>7}{'wall s':>9}{'CPU s':>9}{'added MiB':>12}")
        for cases in (growing(), oversized()):
            for case in cases:
                measure(http, api, case)


if __name__ == "__main__":
    main()
