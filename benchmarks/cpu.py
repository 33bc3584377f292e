"""Races `moeserve serve` against transformers' `generate` on the CPU: `python -m benchmarks.cpu`

The server is timed over HTTP, so its figures include the API process. Each figure is a median.
"""

import argparse
import gc
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx
import psutil
import torch
import transformers
from rich.console import Console
from rich.table import Table

from moeserve.config.model import DEFAULT_MODEL
from tests.support.server import running_server

DECODE_PROMPT_TOKENS = 32

Generate = Callable[[torch.Tensor, int], object]  # [requests, tokens] prompts, and the tokens to add to each


def cpu_seconds() -> float:
    """Of this process and all under it."""
    process = psutil.Process()
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def measure(generate: Generate, args: argparse.Namespace) -> dict[str, float]:
    """Tokens a second for each load."""
    clock = cpu_seconds if args.cpu_time else time.perf_counter

    def seconds(requests: int, length: int, new_tokens: int) -> float:
        prompts = torch.randint(1000, 30000, (requests, length), generator=torch.Generator().manual_seed(0))
        times = []
        for _ in range(args.passes):
            began = clock()
            generate(prompts, new_tokens)
            times.append(clock() - began)
        return median(times)

    seconds(1, 4, 2)  # warms up
    speeds = {}
    for requests in (1, 8):
        first, whole = (seconds(requests, DECODE_PROMPT_TOKENS, count) for count in (1, 1 + args.new_tokens))
        speeds[f"decode, {requests} at once"] = requests * args.new_tokens / (whole - first)
    for length in (128, 512):
        speeds[f"prefill, {length} tokens"] = length / seconds(1, length, 1)
    return speeds


def measure_moeserve(args: argparse.Namespace) -> dict[str, float]:
    with (
        running_server(args.model, "--device=cpu", "--no-enable-prefix-caching") as server,
        httpx.Client(base_url=server.url, timeout=None) as client,
    ):

        def generate(prompts: torch.Tensor, count: int) -> None:
            body = {"prompt": prompts.tolist(), "max_tokens": count, "temperature": 0, "ignore_eos": True}
            reply = client.post("/v1/completions", json=body).raise_for_status().json()
            assert reply["usage"]["completion_tokens"] == len(prompts) * count

        return measure(generate, args)


def measure_transformers(args: argparse.Namespace, dtype: str) -> dict[str, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)

    def generate(prompts: torch.Tensor, count: int) -> None:
        mask = torch.ones_like(prompts)
        model.generate(
            prompts, attention_mask=mask, min_new_tokens=count, max_new_tokens=count, do_sample=False
        )

    return measure(generate, args)


def save(args: argparse.Namespace, ours: dict[str, float], theirs: list[dict[str, float]]) -> None:
    result = {
        "options": {name: value for name, value in vars(args).items() if name != "output"},
        "threads": torch.get_num_threads(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "tokens_per_s": {"moeserve": ours, "transformers": dict(zip(args.dtypes, theirs, strict=True))},
    }
    args.output.write_text(json.dumps(result, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"], help="for transformers")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    args = parser.parse_args()
    ours, theirs = measure_moeserve(args), []
    for dtype in args.dtypes:
        theirs.append(measure_transformers(args, dtype))
        gc.collect()
    title = f"Tokens a {'CPU ' * args.cpu_time}second (threads: {torch.get_num_threads()})"
    table = Table(
        "load", "moeserve", *(f"transformers {d}" for d in args.dtypes), "over the best", title=title
    )
    for load, speed in ours.items():
        others = [speeds[load] for speeds in theirs]
        table.add_row(load, *(f"{value:.1f}" for value in (speed, *others)), f"{speed / max(others):.2f}×")
    Console(width=120).print(table)
    if args.output:
        save(args, ours, theirs)


if __name__ == "__main__":
    main()
