"""Kernels are compiled before the server is ready, into a cache that ranks can share."""

import random
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import triton

from moeserve.ipc.protocol import SamplingParams
from moeserve_kernels.runtime.cuda import compiler
from tests.support.exposing import DEEPSEEK_V3, FP8, QWEN3, write_config
from tests.support.offline import Offline
from tests.support.runners import random_prompt, runner_for

FLAGS = (
    "--load-format dummy --max-model-len 4096 --max-num-seqs 64 --max-num-batched-tokens 2048 "
    "--num-gpu-blocks-override 2048"
)


def test_ranks_that_start_on_one_empty_cache_all_get_whole_kernels(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    cubin, together = b"x" * 2**24, Barrier(4)

    def finish_together(*_):
        together.wait(60)
        return cubin, b"report"

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_run_nvrtc", finish_together)
    with ThreadPoolExecutor(4) as pool:
        binaries = list(
            pool.map(compiler.compile_binary, ["ops/gemm/gemv.cu"] * 4, [{"SHARED_BYTES": 0}] * 4)
        )
    assert all(binary.cubin == cubin and binary.log == "report" for binary in binaries)
    assert sorted(path.suffix for path in (tmp_path / "moeserve").iterdir()) == [".cubin", ".log"]


@pytest.mark.gpu
@pytest.mark.parametrize("config", [QWEN3, DEEPSEEK_V3], ids=["qwen3", "deepseek"])
def test_new_prompt_lengths_compile_nothing(config, tmp_path, monkeypatch):
    runner = runner_for(write_config(tmp_path, config, FP8), FLAGS, "cuda")
    late, specialise = [], compiler.specialise
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: late.append(hook["repr"]))
    monkeypatch.setattr(compiler, "specialise", lambda *args: late.append(args) or specialise(*args))
    lengths = [1, 2, 16, 17, *random.Random(0).sample(range(18, 4000), 46)]
    prompts = [random_prompt(length, length, config["vocab_size"]) for length in lengths]
    for batch in (*([prompt] for prompt in prompts), prompts):
        replies = Offline(runner).generate(batch, SamplingParams(3, top_p=0.9, logprobs=2))
        assert all(len(reply.token_ids) == 3 for reply in replies)
    assert late == []
