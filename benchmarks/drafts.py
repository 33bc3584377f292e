"""What drafts gain and what they cost.

`python -m benchmarks.drafts copying` times the default model, prefill included, with and without lookup.
`python -m benchmarks.drafts speedup PRESET` times decoding on a GPU, with random weights: without drafts,
with the head's published acceptance forced, and with nothing accepted.
"""

import argparse
import gc
import json
import statistics
import time
from collections import defaultdict, deque
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.checkpoints.__main__ import write_config
from benchmarks.checkpoints.presets import PRESETS, Preset
from moeserve.checkpoint.dummy import DummyWeights
from moeserve.checkpoint.hub import fetch_weights
from moeserve.config.model import DEFAULT_MODEL
from moeserve.engine.runner.roofline import WeighingSelector
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup import step_costs
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import SamplingParams
from moeserve.layers.moe import MixtureOfExperts
from moeserve_kernels.core.operation import Operation
from moeserve_kernels.ops.gemm import GROUPED_LINEAR, LINEAR, MLP
from moeserve_kernels.ops.moe.experts import EXPERTS
from tests.support.offline import Offline, Reply
from tests.support.runners import greedy, random_prompt, runner_for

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
# The method, its drafts, and the tokens a step that InferenceX publishes for them on SPEED-Bench's code.
RECIPES = {
    "dsv41-flash-slice": ("dspark", 5, 3.51),
    "qwen3.5-35b-fp8": ("mtp", 3, 3.39),
    "qwen3.8-flash-next-slice-fp8": ("mtp", 3, 2.32),
}
IN_BF16 = {
    "qwen3_5_moe": ["lm_head", "*.in_proj_a", "*.in_proj_b", "mtp.fc"],
    "qwen4_exp": [
        "lm_head",
        "*_attn.*",
        "*.shared_expert.*",
        "*.ple.*_proj",
        "*hyper_connection*",
        "mtp.fc_*",
    ],
}
REPLY_TOKENS = 1024


def speculative_config(method: str, drafts: int, **more: object) -> str:
    return json.dumps({"method": method, "num_speculative_tokens": drafts} | more)


def copying(options: argparse.Namespace) -> None:
    folder = fetch_weights(DEFAULT_MODEL)
    tokenizer, flags = Tokenizer(folder).backend, "--max-model-len 1024 --max-num-batched-tokens 1024"
    configs = {0: None, options.drafts: speculative_config("ngram", options.drafts)}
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


def speedup(options: argparse.Namespace) -> None:
    preset = PRESETS[options.preset].cut(options.layers, options.experts).with_draft_head()
    method, drafts, length = RECIPES[options.preset]
    forced = {"plain": None, "drafts": constant_rates(length, drafts), "none accepted": [0.0] * drafts}
    plain: dict[int, float] = {}
    for name, rates in forced.items():
        config = speculative_config(method, drafts, synthetic_acceptance_rates=rates) if rates else None
        runner = dummy_runner(preset, config, options)
        for count in options.requests:
            seconds, notes = time_decodes(runner, count, options)
            ratio = plain.setdefault(count, seconds) / seconds
            print(
                f"{name:13} {count:4} requests: TPOT {1000 * seconds:6.2f} ms, {ratio:.2f}x; {notes}",
                flush=True,
            )
        del runner
        gc.collect()
        torch.cuda.empty_cache()


def constant_rates(length: float, drafts: int) -> list[float]:
    """Each draft is as likely to follow an accepted one. Filling the first positions would flatter us."""
    chances = torch.linspace(0, 1, 10001, dtype=torch.float64)[:, None] ** torch.arange(1, drafts + 1)
    return chances[(1 + chances.sum(dim=1) - length).abs().argmin()].tolist()


class TokenRouted(DummyWeights):
    """The embedding dominates the residual, so routing follows the token and is close to uniform."""

    def tensor(self, name: str, *args: Any, **options: Any) -> Tensor:
        values = super().tensor(name, *args, **options)
        return values.mul_(16 * values.shape[1] ** 0.5) if "embed_tokens" in name else values


def dummy_runner(preset: Preset, drafts: str | None, options: argparse.Namespace) -> ModelRunner:
    built: defaultdict[tuple[str, str], deque[Any]] = defaultdict(deque)
    build = WeighingSelector.build

    def reusing(selector: WeighingSelector, operation: Operation[Any, Any], spec: Any) -> Any:
        if not options.weight_sets or operation not in (LINEAR, GROUPED_LINEAR, MLP, EXPERTS):
            return build(selector, operation, spec)
        alike = built[operation.name, operation.describe(spec)]
        alike.append(
            build(selector, operation, spec) if len(alike) < options.weight_sets else alike.popleft()
        )
        return alike[-1]

    most, length = max(options.requests), options.context + REPLY_TOKENS
    flags = (
        f"--load-format dummy --max-model-len {length} --max-num-seqs {most} --max-num-batched-tokens 4096 "
        f"--no-enable-prefix-caching --block-size 64 --num-gpu-blocks-override {(most + 1) * length // 64} "
    )
    flags += "--language-model-only " + "--kv-cache-dtype fp8" * preset.config["model_type"].startswith(
        "deepseek"
    )
    with (
        TemporaryDirectory() as folder,
        patch("moeserve.loader.model_loader.DummyWeights", TokenRouted),
        patch.object(WeighingSelector, "build", reusing),
    ):
        write_config(Path(folder), preset, IN_BF16.get(preset.config["model_type"], []))
        return runner_for(Path(folder), flags, options.device, drafts=drafts, timed=True)


def time_decodes(runner: ModelRunner, count: int, options: argparse.Namespace) -> tuple[float, str]:
    """The time for each output token, through the real loop, once all the requests decode."""
    engine = Offline(runner, prefix_caching=False, draft_token_budget=runner.capacity.draft_token_budget)
    prompts = (random_prompt(options.context, seed, runner.vocab_size) for seed in range(count))
    replies = [
        engine.submit(prompt, SamplingParams(REPLY_TOKENS, seed)) for seed, prompt in enumerate(prompts)
    ]
    while not all(len(reply.token_ids) > 10 for reply in replies):
        engine.loop.step()
    first = len(engine.stats)
    seconds = [window_seconds(engine, replies, options.steps) for _ in range(options.passes)]
    assert not any(reply.finish_reason for reply in replies), "lower --steps or --passes"
    steps = engine.stats[first:]
    verified = sum(stats.draft_tokens for stats in steps) / (count * len(steps))
    length = 1 + sum(sum(stats.accepted_by_position) for stats in steps) / (count * len(steps))
    notes = (
        f"{verified:.1f} drafts and {length:.2f} tokens a step, {experts_touched(engine, runner):.0f} experts"
    )
    return statistics.median(
        seconds
    ), f"{notes} a layer; passes {min(seconds) * 1e3:.2f} to {max(seconds) * 1e3:.2f}"


def window_seconds(engine: Offline, replies: list[Reply], steps: int) -> float:
    marks = []
    for count in 2, steps:  # the first two fill the pipeline
        for _ in range(count):
            engine.loop.step()
        marks.append((time.perf_counter(), statistics.mean(len(reply.token_ids) for reply in replies)))
    (began, before), (ended, after) = marks
    return (ended - began) / (after - before)


def experts_touched(engine: Offline, runner: ModelRunner) -> float:
    """In the median layer of one more step, run without its graph."""
    counts, routed = [], MixtureOfExperts.routed

    def counting(*args: Any) -> Any:
        rows, routing = routed(*args)
        counts.append(len(routing.experts[routing.experts >= 0].unique()))
        return rows, routing

    with patch.object(MixtureOfExperts, "routed", counting), patch.object(runner, "graphs", {}):
        engine.loop.step()
    engine.loop.commit()
    return statistics.median(counts)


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
    command = commands.add_parser("speedup")
    command.add_argument("preset", choices=RECIPES)
    command.add_argument("--device", default="cuda")
    command.add_argument("--requests", type=int, nargs="+", default=[1, 32, 256])
    command.add_argument("--context", type=int, default=1024, help="tokens in each prompt")
    command.add_argument("--steps", type=int, default=20, help="in each pass")
    command.add_argument("--passes", type=int, default=5)
    command.add_argument("--layers", type=int, help="fewer layers, for a quick check")
    command.add_argument("--experts", type=int, help="another number of routed experts in each layer")
    command.add_argument(
        "--weight-sets", type=int, help="layers take turns with this many sets of weights, to save memory"
    )
    command.set_defaults(run=speedup)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
