"""What drafts gain and what they cost.

`python -m benchmarks.drafts copying` times the default model, prefill included, with and without lookup.
`python -m benchmarks.drafts cost FOLDER` times a DeepSeek checkpoint's graphs on a GPU. If it has no draft
head, one with random weights is added, which is enough to tell its cost.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

from moeserve.checkpoint.hub import fetch_weights
from moeserve.config.model import DEFAULT_MODEL
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.offline import Offline
from tests.support.runners import greedy, runner_for
from tests.support.timed_graphs import phase_seconds

CODE = '''def parse_duration(text):
    """Turn a duration such as 90s, 15m or 2h into seconds."""
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    text = text.strip().lower()
    if not text:
        raise ValueError("the duration is empty")
    number, unit = text[:-1], text[-1]
    if unit not in units:
        raise ValueError(f"unknown unit {unit!r}: use s, m, h or d")
    seconds = float(number) * units[unit]
    if seconds < 0:
        raise ValueError("a duration cannot be negative")
    return seconds
'''
TASKS = {
    "copying": f"Repeat this code, with the function renamed to to_seconds:\n\n```python\n{CODE}```",
    "free writing": "Write a short story about a lighthouse keeper.",
}
CHAT = "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"


def speculative_config(method: str, drafts: int) -> str:
    return json.dumps({"method": method, "num_speculative_tokens": drafts})


def copying(options: argparse.Namespace) -> None:
    folder = fetch_weights(DEFAULT_MODEL)
    tokenizer, flags = Tokenizer(folder).backend, "--max-model-len 1024 --max-num-batched-tokens 1024"
    runners = {
        drafts: runner_for(
            folder, flags, options.device, drafts=drafts and speculative_config("ngram", drafts)
        )
        for drafts in (0, options.drafts)
    }
    for task, request in TASKS.items():
        prompt = tokenizer.encode(CHAT.format(request), add_special_tokens=False).ids
        rates: dict[int, list[float]] = {drafts: [] for drafts in runners}
        for _ in range(options.passes):
            for drafts, runner in runners.items():
                engine, began = Offline(runner), options.clock()
                (reply,) = engine.generate([prompt], greedy(options.tokens, stop_token_ids=(0,)))
                rates[drafts].append(len(reply.token_ids) / (options.clock() - began))
        plain, drafted = map(statistics.median, rates.values())
        print(
            f"{task}: {plain:.1f} tok/s plain, {drafted:.1f} with {options.drafts} drafts "
            f"({drafted / plain:.2f}x; {len(reply.token_ids)} tokens in {len(engine.stats)} steps)"
        )


def cost(options: argparse.Namespace) -> None:
    flags = "--max-model-len 2048 --max-num-seqs 256 --num-gpu-blocks-override 8192"
    plain = runner_for(options.folder, flags, "cuda")
    steps = {count: sum(phase_seconds(plain, count).values()) for count in (1, 256)}
    del plain
    verifying = runner_for(options.folder, flags, "cuda", drafts=speculative_config("ngram", 1))
    one, saturated = (phase_seconds(verifying, count, drafts) for count, drafts in ((1, 1), (256, 0)))
    del verifying
    with_head = '--load-format dummy --hf-overrides {"num_nextn_predict_layers":1}'
    headed = runner_for(options.folder, f"{flags} {with_head}", "cuda", drafts=speculative_config("mtp", 1))
    rows = {
        "1 request, plain step": (steps[1], 1),
        "1 request, verifying 1 draft": (one["forward"] + one["sample"], 1),
        "1 request, n-gram lookup": (one["draft"], 1),
        "1 request, the draft head": (phase_seconds(headed, 1, 1)["draft"], 1),
        "256 requests, plain step": (steps[256], 256),
        "256 requests, n-gram lookup": (saturated["draft"], 256),
        "256 requests, filling the head's cache": (phase_seconds(headed, 256)["draft"], 256),
    }
    for name, (seconds, count) in rows.items():
        print(f"{name:40} {1000 * seconds:7.3f} ms  {seconds / steps[count]:.3f}x a plain step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("copying")
    command.add_argument("--device", default="cpu")
    command.add_argument("--drafts", type=int, default=7)
    command.add_argument("--tokens", type=int, default=160)
    command.add_argument("--passes", type=int, default=3)
    command.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter,
        help="count this process's CPU time, for a busy machine; use with one thread",
    )  # fmt: skip
    command.set_defaults(run=copying)
    command = commands.add_parser("cost")
    command.add_argument("folder", type=Path)
    command.set_defaults(run=cost)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
