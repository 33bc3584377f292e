"""What the runner adds to a decode step on a GPU: `python -m benchmarks.runner_step`.

It prints the host's time for a step, and the device's time to choose tokens under each kind of sampling.
The model has Qwen3-30B-A3B's widths and one layer, since neither time depends on its depth.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from triton.testing import do_bench_cudagraph

from moeserve.engine.runner.runner import ModelRunner
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.sampling import SampledRows, SamplerSpec, SamplingRow
from moeserve_kernels.ops.step.sampling.rows import knob_table
from moeserve_kernels.ops.step.sampling.triton_sampler import TritonSampler
from tests.support.exposing import FP8, QWEN3, write_config
from tests.support.runners import runner_for
from tests.support.timed_graphs import start_decoding, take_step

COUNTS = (1, 32, 256, 1000)
SAMPLINGS = {
    "greedy": SamplingRow(),
    "temperature": SamplingRow(0.7),
    "top-p 0.9": SamplingRow(0.7, top_p=0.9),
    "top-k 20, top-p": SamplingRow(0.6, top_p=0.95, top_k=20),
}
POSITIONS = 16  # top-p's time depends on the draw, so each figure is a mean over this many


def host_microseconds(runner: ModelRunner, count: int) -> float:
    plan, times = start_decoding(runner, count), []
    for step in range(50):
        plan.decode_slots = (
            plan.decode_slots[::-1] if step % 2 else plan.decode_slots
        )  # so that they are sent
        began = time.perf_counter()
        pending = take_step(runner, plan)
        launched = time.perf_counter()
        torch.cuda.synchronize()
        done = time.perf_counter()
        pending.result()
        times.append(launched - began + time.perf_counter() - done)
    return 1e6 * statistics.mean(times[10:])


def choice_microseconds(count: int, knobs: SamplingRow) -> float:
    target, vocab = Target.detect("cuda"), QWEN3["vocab_size"]
    sampler, logits = TritonSampler(SamplerSpec(vocab), target), torch.randn(count, vocab, device="cuda")
    slots = torch.arange(1, count + 1, dtype=torch.int32, device="cuda")
    table = knob_table([knobs._replace(seed=seed) for seed in range(count)], target.device)
    draws = [partial(sampler.choose, logits, SampledRows(slots, slots + n, table)) for n in range(POSITIONS)]
    return 1000 * do_bench_cudagraph(lambda: [draw() for draw in draws], rep=5) / POSITIONS


def main() -> None:
    flags = "--max-model-len 2048 --max-num-seqs 1024 --max-num-batched-tokens 1024"
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(Path(scratch), QWEN3 | {"num_hidden_layers": 1}, FP8)
        runner = runner_for(folder, f"{flags} --num-gpu-blocks-override 32768 --load-format dummy", "cuda")
    print(f"{'µs':>8}", *(f"{name:>16}" for name in ("host", *SAMPLINGS)))
    for count in COUNTS:
        times = (
            host_microseconds(runner, count),
            *(choice_microseconds(count, each) for each in SAMPLINGS.values()),
        )
        print(f"{count:8}", *(f"{each:16.1f}" for each in times))


if __name__ == "__main__":
    main()
