"""Times the default model, prefill included, with and without n-gram lookup.

python -m benchmarks.drafts.copying [--cpu-time]
"""

import argparse
import json
import statistics
import time
from types import SimpleNamespace
from unittest.mock import patch

from moeserve.checkpoint.hub import fetch_weights
from moeserve.config.model import DEFAULT_MODEL
from moeserve.engine.startup import step_costs
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.offline import Offline
from tests.support.runners import greedy, runner_for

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


def copying(options: argparse.Namespace) -> None:
    folder = fetch_weights(DEFAULT_MODEL)
    tokenizer, flags = Tokenizer(folder).backend, "--max-model-len 1024 --max-num-batched-tokens 1024"
    configs = {
        0: None,
        options.drafts: json.dumps({"method": "ngram", "num_speculative_tokens": options.drafts}),
    }
    with patch.object(step_costs, "time", SimpleNamespace(perf_counter=options.clock)):
        runners = {
            n: runner_for(folder, flags, options.device, drafts=c, timed=True) for n, c in configs.items()
        }
    for task, request in TASKS.items():
        prompt = tokenizer.encode(CHAT.format(request), add_special_tokens=False).ids
        rates: dict[int, list[float]] = {drafts: [] for drafts in runners}
        for _ in range(options.passes):
            for drafts, runner in runners.items():
                engine = Offline(runner, draft_token_budget=runner.capacity.draft_token_budget)
                began = options.clock()
                (reply,) = engine.generate([prompt], greedy(options.tokens, stop_token_ids=(0,)))
                rates[drafts].append(len(reply.token_ids) / (options.clock() - began))
        plain, drafted = map(statistics.median, rates.values())
        print(
            f"{task}: {plain:.1f} tok/s plain, {drafted:.1f} with {options.drafts} drafts "
            f"({drafted / plain:.2f}x; {len(reply.token_ids)} tokens in {len(engine.stats)} steps)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--drafts", type=int, default=7)
    parser.add_argument("--tokens", type=int, default=160)
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument(
        "--cpu-time", dest="clock", action="store_const", const=time.process_time, default=time.perf_counter,
        help="count this process's CPU time, for a busy machine; use with one thread",
    )  # fmt: skip
    copying(parser.parse_args())
