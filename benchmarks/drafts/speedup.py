"""The median TPOT of one server without drafts, with its head's published acceptance forced, and with none.

    python -m benchmarks.drafts.speedup [PRESET ...]

Each checkpoint in turn gets a server with random weights and a draft head, which is timed over HTTP.
Loads are written as for `benchmarks.race`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import Request

import msgspec
import numpy as np

from benchmarks import race
from benchmarks.checkpoints.__main__ import write_config, write_tokenizer
from benchmarks.checkpoints.presets import PRESETS
from benchmarks.drafts.rank import DRAFTS, NONE_ACCEPTED, ORDER, PLAIN, REPORT, WEIGHT_SETS, Report
from moeserve_files import write_atomic

# The method, its drafts, and the tokens a step that InferenceX publishes for them on SPEED-Bench's code.
RECIPES = {
    "dsv41-flash-slice": ("dspark", 5, 3.51),
    "qwen3.5-35b-fp8": ("mtp", 3, 3.39),
    "qwen3.8-flash-next-slice-fp8": ("mtp", 3, 2.32),
}
IN_BF16 = {
    "qwen3_5_moe": "lm_head *.in_proj_a *.in_proj_b mtp.fc",
    "qwen4_exp": "lm_head *_attn.* *.shared_expert.* *.ple.*_proj *hyper_connection* mtp.fc_*",
}
# Replies must be long. With short ones, the median moves by a tenth with the step that its prompt arrives in.
LOADS = "1x1024x256x4,32x1024x256x32,256x1024x256x256"
PAGE, CONTEXT = 64, 33000
WARM_UP_TOKENS = 24
PROMPT_WORDS = 4096  # the load tester takes a second to read a whole vocabulary
SERVE = "import sys; from moeserve.cli.serve import main; main(sys.argv[1:], 'benchmarks.drafts.rank:serve')"


def constant_rates(length: float, drafts: int) -> list[float]:
    """Each draft is as likely to follow an accepted one. Filling the first positions would flatter us."""
    rates = np.linspace(0, 1, 10001)[:, None] ** np.arange(1, drafts + 1)
    return rates[np.abs(1 + rates.sum(axis=1) - length).argmin()].tolist()


@dataclass
class Server:
    name: str
    folder: Path
    url: str
    process: subprocess.Popen[bytes]
    results: dict[tuple[str, str], tuple[float, Report]] = field(default_factory=dict)  # by load and mode

    def wait_until_healthy(self) -> None:
        while not race.is_healthy(self.url):
            self._pause(0.1)

    def warm_up(self) -> None:
        for mode in PLAIN, DRAFTS, NONE_ACCEPTED:
            report = self.order(mode)
            self.ask(WARM_UP_TOKENS)
        print(f"{self.name} started with drafts in {report.start_seconds:.0f} s, {report.graphs} graphs")

    def ask(self, tokens: int) -> None:
        body = json.dumps({"prompt": [10] * 16, "max_tokens": tokens, "ignore_eos": True}).encode()
        race.DIRECT.open(
            Request(f"{self.url}/v1/completions", body, {"Content-Type": "application/json"})
        ).close()

    def order(self, mode: str) -> Report:
        write_atomic(self.folder / ORDER, mode.encode())
        self.ask(1)  # an idle rank would look only at its next heartbeat
        while (self.folder / ORDER).exists():
            self._pause(0.005)
        return msgspec.json.decode((self.folder / REPORT).read_bytes(), type=Report)

    def measure(self, load: str, mode: str, passes: int) -> None:
        self.order(mode)
        flags = [f"--base-url={self.url}", f"--tokenizer={self.folder / 'words'}", "--num-warmups=0"]
        tpot, report = self.results[load, mode] = (
            race.measure(load, passes, flags)["tpot_p50_ms"],
            self.order(mode),
        )
        print(
            f"{self.name} {load} {mode}: TPOT {tpot:.2f} ms, {self.results[load, PLAIN][0] / tpot:.2f}x; "
            f"{report.drafts:.1f} drafts and {report.tokens:.2f} tokens a step, {report.experts:.0f} experts",
            flush=True,
        )

    def row(self, load: str) -> str:
        (plain, alone), (drafts, drafted), (wasted, _) = (
            self.results[load, mode] for mode in (PLAIN, DRAFTS, NONE_ACCEPTED)
        )
        return (
            f"| `{self.name}` | {load.split('x')[0]} | {plain:.2f} / {drafts:.2f} | "
            f"**{plain / drafts:.2f}×** | "
            f"{drafted.tokens:.2f} | {alone.experts:.0f} / {drafted.experts:.0f} | {plain / wasted:.2f}× |"
        )

    def _pause(self, seconds: float) -> None:
        if self.process.poll() is not None:
            raise SystemExit(f"The server of {self.name} stopped.")
        time.sleep(seconds)


def serve_flags(name: str, loads: list[str]) -> list[str]:
    method, drafts, length = RECIPES[name]
    rates = constant_rates(length, drafts)
    config = {"method": method, "num_speculative_tokens": drafts, "synthetic_acceptance_rates": rates}
    sizes = [[int(size) for size in load.split("x")[:3]] for load in loads]
    pages = max(count * ((given + asked) // PAGE + 2) for count, given, asked in [*sizes, (1, CONTEXT, 0)])
    flags = (
        f"--load-format dummy --language-model-only --no-enable-prefix-caching --max-model-len {CONTEXT} "
        f"--max-num-seqs {max(sizes)[0]} --block-size {PAGE} --num-gpu-blocks-override {pages}"
    )
    flags += " --kv-cache-dtype fp8" * name.startswith("ds")
    return [*flags.split(), "--speculative-config", json.dumps(config)]


@contextmanager
def started(name: str, options: argparse.Namespace) -> Iterator[Server]:
    preset = PRESETS[name].cut(options.layers, options.experts).with_draft_head()
    port, url = options.port, f"http://127.0.0.1:{options.port}"
    if race.is_healthy(url):
        raise SystemExit(f"Another server answers at {url}: choose another --port.")
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_config(folder, preset, IN_BF16.get(preset.config["model_type"], "").split())
        write_tokenizer(folder, preset.text["vocab_size"])
        (folder / "words").mkdir()
        write_tokenizer(folder / "words", min(PROMPT_WORDS, preset.text["vocab_size"]))
        (folder / WEIGHT_SETS).write_text(str(options.weight_sets))
        address = f"--host 127.0.0.1 --port {port} --grpc-port {port + 1}".split()
        command = [sys.executable, "-c", SERVE, temporary, *address, *serve_flags(name, options.loads)]
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            try:
                yield Server(name, folder, url, process)
            finally:
                process.terminate()


def rows_of(name: str, options: argparse.Namespace) -> list[str]:
    with started(name, options) as server:
        server.wait_until_healthy()
        server.warm_up()
        for load, mode in product(options.loads, (PLAIN, DRAFTS, NONE_ACCEPTED)):
            server.measure(load, mode, options.passes)
        return [server.row(load) for load in options.loads]


def speedup(options: argparse.Namespace) -> None:
    rows = [row for name in options.presets or RECIPES for row in rows_of(name, options)]
    print("| Checkpoint | Requests | Median TPOT | Gain | Tokens a step | Experts touched | None accepted |")
    print("|---|--:|--:|--:|--:|--:|--:|", *rows, sep="\n")


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("presets", nargs="*", metavar="PRESET", help=f"default: {', '.join(RECIPES)}")
    add("--loads", type=race.parse_loads, default=LOADS, help="default: %(default)s")
    add("--passes", type=int, default=1, help="each figure is the median of this many")
    add("--weight-sets", type=int, default=4, help="that layers take turns with, or 0 (default: %(default)s)")
    add("--layers", type=int, help="fewer layers, for a quick check")
    add("--experts", type=int, help="another number of routed experts in each layer")
    add("--port", type=int, default=8000, help="for HTTP; gRPC takes the next")
    options = parser.parse_args(argv)
    if unknown := set(options.presets) - set(RECIPES):
        parser.error(f"{unknown.pop()} has no published acceptance: choose from {', '.join(RECIPES)}")
    return options


if __name__ == "__main__":
    speedup(parse(sys.argv[1:]))
