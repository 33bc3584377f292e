"""Puts the loads of docs/performance.md on any OpenAI-compatible server, and writes one result file.

    python -m benchmarks.race FOLDER --server moeserve -- moeserve serve FOLDER --max-model-len 33000

FOLDER is the checkpoint that is served. A command after `--` is started and stopped; without one, the server
must be running. A load is CONCURRENCY x INPUT x OUTPUT x REQUESTS, greedy and with no shared prefix, unless:

    +sampled    it samples as Qwen recommends: temperature, top-k, top-p and a presence penalty
    +sharedN    every prompt starts with the same N tokens, as with a system prompt and tools
    +turnsN     each request is a conversation: N times over, INPUT new tokens follow the last reply
    +rateN      requests arrive at random, N a second on average
"""

import argparse
import contextlib
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moeserve_files import write_atomic
from moeserve_loadtest.cli.main import main as bench
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.files import ResultFile, read_runs, write_keeping

RESULTS = Path(__file__).with_name("results")
LOADS = {
    "1x1024x256x4": "1 request",
    "8x1024x256x16": "8 requests",
    "32x1024x256x64": "32 requests",
    "256x1024x256x512": "256 requests",
    "1000x1024x128x1000": "1,000 at once",
    "1x8192x2x4": "8k prompt",
    "16x10000x256x16": "16 × 10k prompts",
    "1x32000x64x2": "32k prompt",
    "32x1024x128x32+shared8192+turns6+sampled": "agents",
    "256x1500x200x200+rate20+sampled": "chat",
}
SIZE = r"[1-9]\d*"
LOAD = re.compile(rf"{SIZE}(x{SIZE}){{3}}(\+sampled|\+shared\d+|\+(turns|rate){SIZE})*")
SUFFIXES = {
    "sampled": "--temperature 0.7 --top-k 20 --top-p 0.8 --presence-penalty 1.5",
    "shared": "--random-prefix-len {}",
    "turns": "--multi-turn-num-turns {}",
    "rate": "--request-rate {}",
}
# A result's keys, and the load tester's for the same figures.
FIGURES = {
    "output_tok_s": "output_throughput",
    "total_tok_s": "total_token_throughput",
    "ttft_p50_ms": "median_ttft_ms",
    "tpot_p50_ms": "median_tpot_ms",
    "itl_p50_ms": "median_itl_ms",
    "itl_p99_ms": "p99_itl_ms",
}
MOST_WARMUPS = 64
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parse_loads(text: str) -> list[str]:
    by_title = {title: load for load, title in LOADS.items()}
    loads = [by_title.get(load, load) for load in re.split(r",(?!000 )", text)]  # as in "1,000 at once"
    if wrong := [load for load in loads if not LOAD.fullmatch(load)]:
        titles = ", ".join(map(repr, by_title))
        raise argparse.ArgumentTypeError(f"{wrong[0]!r} is not a load such as 8x1024x256x16, or {titles}")
    return loads


def parse_url(text: str) -> str:
    """As the load tester reads it, so that both ask the same server."""
    return (text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1")


def bench_flags(load: str) -> list[str]:
    """The flags of `moeserve bench serve` for a load."""
    sizes, *suffixes = load.split("+")
    concurrency, input_len, output_len, count = sizes.split("x")
    flags = f"--max-concurrency {concurrency} --input-len {input_len} --output-len {output_len}"
    flags += f" --num-prompts {count} --num-warmups {min(int(concurrency), MOST_WARMUPS)} --temperature 0"
    for suffix in suffixes:
        name = suffix.rstrip("0123456789")
        flags += " " + SUFFIXES[name].format(suffix.removeprefix(name))
    return flags.split()


def measure(load: str, passes: int, common_flags: list[str]) -> dict[str, Any]:
    """Each figure is the median of the passes. Any failed request ends the race."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        file = Path(folder, "runs.json")
        flags = [*bench_flags(load), *common_flags, f"--num-runs={passes}", f"--result-filename={file}"]
        runs = [] if bench(["serve", *flags]) else [run.figures for run in read_runs(file)]
    if not runs or any(run["failed"] for run in runs):
        raise SystemExit(f"The load {load} failed.")
    figures = {ours: [run[theirs] for run in runs] for ours, theirs in FIGURES.items()}
    figures["cached_share"] = [run.get("total_cached_tokens", 0) / run["total_input_tokens"] for run in runs]
    return {"load": load} | {key: round(statistics.median(values), 3) for key, values in figures.items()}


def is_healthy(url: str) -> bool:
    try:
        with DIRECT.open(f"{url}/health", timeout=10):
            return True
    except OSError:
        return False


def ask_once(url: str) -> None:
    with DIRECT.open(f"{url}/v1/models") as reply:
        body = {"model": json.load(reply)["data"][0]["id"], "prompt": [10] * 16, "max_tokens": 2}
    headers = {"Content-Type": "application/json"}
    DIRECT.open(urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)).close()


@contextlib.contextmanager
def serving(command: list[str], url: str, timeout: float) -> Iterator[dict[str, float]]:
    """Runs the server, and gives the time from its launch to its first reply."""
    if is_healthy(url):
        raise SystemExit(f"Another server answers at {url}: stop it, or give no command.")
    start = time.monotonic()
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        raise SystemExit(f"Cannot run {command[0]}: {error.strerror}.") from error
    with server:
        try:
            print(f"Waiting for {url}, which must be where the server listens (--base-url).", flush=True)
            while not is_healthy(url):
                if server.poll() is not None:
                    raise SystemExit(f"The server ended with status {server.returncode} before it answered.")
                if time.monotonic() > start + timeout:
                    raise SystemExit(f"Nothing answered at {url} within {timeout:g} s (--start-timeout).")
                time.sleep(0.25)
            try:
                ask_once(url)
            except OSError as error:
                raise SystemExit(f"The first request to {url} failed: {error}.") from error
            yield {"first_reply_s": round(time.monotonic() - start, 1)}
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(60)
            server.kill()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("folder", type=Path, help="gives the tokenizer, and the result its name")
    add("--name", help="for the result, in place of the folder's, such as qwen3-30b-fp8-portable")
    add("--server", required=True, help="for the result's name, such as moeserve or vllm036")
    add("--gpu", default="h200", help="likewise (default: %(default)s)")
    add("--results", type=Path, default=RESULTS, help="default: benchmarks/results")
    add("--base-url", type=parse_url, default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--loads", type=parse_loads, default=list(LOADS), help="separated by commas (default: all ten)")
    add("--passes", type=int, default=1, help="each figure is the median of this many")
    add("--processes", type=int, default=1, help="of the load tester")
    add("--start-timeout", type=float, default=900, help="in seconds")
    split = argv.index("--") if "--" in argv else len(argv)
    args, command = parser.parse_args(argv[:split]), argv[split + 1 :]
    path = args.results / f"{args.name or args.folder.resolve().name}.{args.server}.{args.gpu}.json"
    # A server can take minutes to start, so mistakes are looked for first.
    if not any(args.folder.glob("tokenizer*.json")):
        parser.error(f"{args.folder} is not a checkpoint's folder: it has no tokenizer")
    if min(args.passes, args.processes) < 1:
        parser.error("--passes and --processes must be at least 1")
    try:
        ResultFile(path, append=False)
    except BenchError as error:
        parser.error(str(error))
    flags = [f"--base-url={args.base_url}", f"--tokenizer={args.folder}", f"--processes={args.processes}"]
    with contextlib.ExitStack() as stack:
        start = stack.enter_context(serving(command, args.base_url, args.start_timeout)) if command else {}
        loads: list[dict[str, Any]] = []
        for load in args.loads:
            loads.append(measure(load, args.passes, flags))
            print(loads[-1], flush=True)
            write = write_keeping if len(loads) == 1 else write_atomic
            write(path, json.dumps(start | {"loads": loads}, indent=1).encode())
    print(f"Wrote {path}.")


if __name__ == "__main__":
    main(sys.argv[1:])
