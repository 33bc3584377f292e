"""What the host tier gains and costs on a GPU: `python -m benchmarks.host_tier MODEL [flags of serve]`.

It drives the real scheduler, runner and copier in one process. Give it a GPU cache of about 76,000 tokens,
a third of what its agents need: for Qwen3-30B-A3B, `--kv-cache-memory-bytes 7G --kv-offloading-size 22`.
"""

import random
import statistics
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch

from moeserve.cli.flags import parse_settings
from moeserve.engine.kv_transfer.copier import RankCopier
from moeserve.engine.startup.build import build_runner
from moeserve.ipc.protocol import SamplingParams
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.transfers import Moves, Transfer
from tests.support.fake_runner import FakeRunner
from tests.support.offline import Offline

CONVERSATION_TOKENS = 24_000
AGENTS, SHARED_TOKENS, TURNS, TURN_TOKENS, REPLY_TOKENS = 32, 8192, 6, 1024, 128
# Requests at once, prompt tokens, reply tokens and requests in all.
UNIQUE_LOADS = [(32, 1024, 64, 64), (1, 8192, 2, 6)]

rng = random.Random(0)


def tokens(count):
    return rng.choices(range(10, 40_000), k=count)


def reply_of(length):
    return SamplingParams(length, temperature=0)


def first_token(engine, prompt):
    began, reply = time.perf_counter(), engine.submit(prompt, reply_of(1))
    while not reply.finish_reason:
        engine.loop.step()
    seconds = time.perf_counter() - began
    engine.finish()
    return seconds, reply


def copy_speeds(runner, copier, timing):
    count = CONVERSATION_TOKENS // runner.capacity.page_size
    size = count * sum(stack.entry_bytes for stack in runner.pools.pages)
    device = rng.sample(range(1, runner.capacity.num_pages + 1), count)
    host = rng.sample(range(copier.host.num_pages), count)
    for kind, moves in (("store", Moves(device, host)), ("load", Moves(host, device))):
        times = []
        with timing():
            for _ in range(3):
                began = time.perf_counter()
                copier.start(Transfer(0, kind, moves, Moves()))
                launched = time.perf_counter() - began
                while not copier.finished():
                    pass
                times.append(time.perf_counter() - began)
        print(f"{kind}: {size / min(times) / 1e9:.1f} GB/s, launched in {launched * 1e3:.1f} ms")


def evicted_conversation(runner, copier, timing):
    engine, history = Offline(runner, copier=copier), tokens(CONVERSATION_TOKENS)
    first_token(engine, history)
    for _ in range(2):
        for _ in range(runner.capacity.num_pages * runner.capacity.page_size // 8192 + 1):
            first_token(engine, tokens(8192))
        history += tokens(64)
        with timing():
            loaded, reply = first_token(engine, history)
        print(f"first token from the host: {loaded * 1e3:.1f} ms, {reply.cached_tokens} tokens cached")
    with timing():
        computed = min(first_token(Offline(runner), history)[0] for _ in range(2))
    print(f"first token by computing: {computed * 1e3:.1f} ms, {computed / loaded:.1f} times as long")


def agents_cached_share(engine):
    shared, cached, read = tokens(SHARED_TOKENS), 0, 0

    def turn(history, left):
        prompt = history + tokens(TURN_TOKENS)
        return prompt, left - 1, engine.submit(prompt, reply_of(REPLY_TOKENS))

    turns = [turn(shared, TURNS) for _ in range(AGENTS)]
    while turns:
        engine.loop.step()
        for prompt, left, reply in [each for each in turns if each[2].finish_reason]:
            turns.remove((prompt, left, reply))
            cached, read = cached + reply.cached_tokens, read + len(prompt)
            if left:
                turns.append(turn(prompt + reply.token_ids, left))
    engine.finish()
    return cached / read


def agents(runner, copier):
    """The scheduler alone decides what hits, so the unlimited cache needs no GPU."""
    capacity = runner.capacity
    sizes = {name: getattr(capacity, name) for name in ("page_size", "max_model_len", "max_step_tokens")}
    unlimited = agents_cached_share(Offline(FakeRunner(checks=False, num_pages=10**5, **sizes)))
    device_only = agents_cached_share(
        Offline(FakeRunner(checks=False, num_pages=capacity.num_pages, **sizes))
    )
    with_host = agents_cached_share(Offline(runner, copier=copier))
    print(f"agents' cached share: {with_host:.3f}; unlimited {unlimited:.3f}; no host tier {device_only:.3f}")


def unique_seconds(engine, concurrency, length, reply_length, count):
    prompts, running, began = [tokens(length) for _ in range(count)], [], time.perf_counter()
    while prompts or running:
        while prompts and len(running) < concurrency:
            running.append(engine.submit(prompts.pop(), reply_of(reply_length)))
        engine.loop.step()
        running = [reply for reply in running if not reply.finish_reason]
    seconds = time.perf_counter() - began
    engine.finish()
    return seconds


def traffic_that_never_hits(runner, copier, timing):
    """Both engines stay full, so every page is stored. They overwrite each other's, which nothing reads."""
    engines = Offline(runner), Offline(runner, copier=copier)
    for engine in engines:
        unique_seconds(engine, 8, 8192, 1, 8)
    for load in UNIQUE_LOADS:
        passes = []
        for _ in range(3):
            with timing():
                passes.append([unique_seconds(engine, *load) for engine in engines])
        plain, tiered = map(statistics.median, zip(*passes, strict=True))
        print(
            f"never hits, {load}: {plain:.3f} s, and {tiered:.3f} s with the tier ({tiered / plain - 1:+.1%})"
        )


def main(argv, timing=nullcontext):
    """Whatever is timed runs inside `timing()`."""
    settings = parse_settings(argv)
    folder = Path(settings.model.model)
    runner = build_runner(settings, folder, Meshes(device=torch.device("cuda", 0)))
    began = time.perf_counter()
    copier = RankCopier(settings, runner, folder)
    print(f"{runner.device_name}: {copier.host}, pinned in {time.perf_counter() - began:.1f} s")
    copy_speeds(runner, copier, timing)
    evicted_conversation(runner, copier, timing)
    traffic_that_never_hits(runner, copier, timing)
    agents(runner, copier)


if __name__ == "__main__":
    main(sys.argv[1:])
