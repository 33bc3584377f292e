"""Whole servers in each layout, against transformers."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest
import torch

from moeserve.config.model import DEFAULT_MODEL
from moeserve.parallel.records import read_loads
from tests.engine.runner.test_drafts import DRAFTS, VOCAB, Headed
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import write_v4, write_v32
from tests.support.deepseek_v41 import write_v41
from tests.support.qwen import write_hybrid
from tests.support.runners import random_prompt
from tests.support.server import running_server, wait_until

EXACT = ["--dtype=float32", "--activation-quantization=none", "--max-model-len=2000", "--max-num-seqs=16"]
BURST = (150, 1, 2, 40, 3, 17, 5)
NEW_TOKENS = 6


def request(prompt, **fields):
    return {"prompt": prompt, "temperature": 0, "ignore_eos": True, "max_tokens": NEW_TOKENS} | fields


def logprobs_from(server, prompt):
    """Of the prompt after its first token, and of the greedy reply."""
    reply = httpx.post(
        f"{server.url}/v1/completions", json=request(prompt, echo=True, logprobs=0), timeout=300
    )
    return reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1:]


@torch.no_grad()
def logprobs_of(oracle, prompt):
    tokens = torch.tensor([prompt])
    for _ in range(NEW_TOKENS):
        logprobs = oracle(tokens, use_cache=False).logits[0].log_softmax(dim=-1)
        tokens = torch.cat((tokens, logprobs[-1].argmax().view(1, 1)), dim=1)
    return pytest.approx(logprobs.gather(1, tokens[0, 1:, None])[:, 0].tolist(), abs=1e-3)


def metric(server, name):
    values = re.findall(rf"^{name}(?:{{.*}})? (\S+)$", httpx.get(f"{server.url}/metrics").text, re.MULTILINE)
    assert values, name
    return sum(map(float, values))


def abandon_a_reply(server, prompt):
    body = request(prompt, max_tokens=1500, stream=True)
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=300) as reply:
        next(reply.raise_for_status().iter_lines())


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("qwen3_moe fp8", "-dp 4 -ep"),
        pytest.param("deepseek_v3 nvfp4", "-dp 4 -ep --expert-dispatch low-latency", marks=pytest.mark.slow),
        pytest.param("deepseek_v3 fp8", "-dp 2 -tp 2 -ep", marks=pytest.mark.slow),
        pytest.param("qwen3_moe nvfp4", "-tp 4 -ep", marks=pytest.mark.slow),
        pytest.param("deepseek_v3 fp8", "-dp 2 -tp 2", marks=pytest.mark.slow),
    ],
)
def test_one_request_an_uneven_burst_and_aborts(model, flags, checkpoints, device, tmp_path):
    checkpoint, generator = checkpoints[model], torch.Generator().manual_seed(0)
    prompts = [torch.randint(4, 900, (length,), generator=generator).tolist() for length in BURST]
    expected = [logprobs_of(checkpoint.oracle, prompt) for prompt in prompts]
    small = [
        "--max-num-batched-tokens=64",
        "--num-gpu-blocks-override=512",
        f"--record-expert-load={tmp_path}",
    ]
    with (
        running_server(checkpoint.folder, *flags.split(), *EXACT, *small, f"--device={device}") as server,
        ThreadPoolExecutor(16) as pool,
    ):
        assert logprobs_from(server, prompts[3]) == expected[3]
        aborts = [pool.submit(abandon_a_reply, server, prompt) for prompt in prompts[:3]]
        assert list(pool.map(lambda prompt: logprobs_from(server, prompt), prompts)) == expected
        assert [abort.result() for abort in aborts] == [None] * 3
        wait_until(lambda: metric(server, "vllm:num_requests_running") == 0)
        assert metric(server, "vllm:generation_tokens_total") < 1500
        for index in (0, 5):
            assert logprobs_from(server, prompts[index]) == expected[index]
        assert (metric(server, "moeserve_expert_imbalance_count") > 0) == ("-ep" in flags)
    assert min(map(sum, read_loads([tmp_path]).values())) > 2 * sum(BURST)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-dp 2 -ep", "-dp 2 -tp 2 -ep --expert-dispatch low-latency"])
def test_a_draft_heads_experts_are_shared_too(flags, device, tmp_path):
    headed, generator = Headed(tmp_path), torch.Generator().manual_seed(0)
    prompts = [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in BURST]
    expected = [logprobs_of(headed.model, prompt) for prompt in prompts]
    drafting = [f"--speculative-config={DRAFTS['mtp']}", "--max-num-batched-tokens=64", f"--device={device}"]
    with running_server(tmp_path, *flags.split(), *EXACT, *drafting) as server, ThreadPoolExecutor() as pool:
        assert logprobs_from(server, prompts[3]) == expected[3]
        assert list(pool.map(lambda prompt: logprobs_from(server, prompt), prompts)) == expected
        assert metric(server, "vllm:spec_decode_num_draft_tokens_total") > 0


@pytest.mark.slow
@pytest.mark.real_model
def test_granite_on_two_ranks_that_share_its_experts():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return n\n"]
    prompts = AutoTokenizer.from_pretrained(DEFAULT_MODEL)(texts).input_ids
    with running_server("-dp=2", "-ep", "--device=cpu", *EXACT) as server, ThreadPoolExecutor() as pool:
        actual = list(pool.map(lambda prompt: logprobs_from(server, prompt), prompts))
    oracle = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    assert actual == [logprobs_of(oracle, prompt) for prompt in prompts]


@pytest.mark.gpu
def test_decode_graphs_hold_nccl_dispatch_on_every_gpu(tmp_path):
    """With one GPU this is a group of one. Every expert serves every token, so none is rerouted."""
    gpus = torch.cuda.device_count()
    sizes = {"num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 128}
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe", "bf16", **sizes)
    flags = [
        f"-dp={min(gpus, 8)}",
        "-ep",
        "--expert-dispatch=low-latency",
        "--max-num-seqs=8",
        "--max-model-len=256",
    ]
    with running_server(tmp_path, *flags, "--num-gpu-blocks-override=256") as server:
        assert re.search(r"with [1-9]\d* graphs", server.log)
        assert_as_accurate_as_bfloat16(server, checkpoint)


def assert_as_accurate_as_bfloat16(server, checkpoint):
    body = request([list(range(4, 4 + length)) for length in BURST], logprobs=0, return_token_ids=True)
    choices = (
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=300)
        .raise_for_status()
        .json()["choices"]
    )
    errors, allowed = [], []
    rounded = copy.deepcopy(checkpoint.oracle).bfloat16()
    for prompt, choice in zip(body["prompt"], choices, strict=True):
        tokens, reply = torch.tensor([prompt + choice["token_ids"]]), slice(len(prompt) - 1, -1)
        with torch.no_grad():
            truth, peer = (
                m(tokens).logits[0, reply].float().log_softmax(dim=-1) for m in (checkpoint.oracle, rounded)
            )
        errors.append(
            torch.tensor(choice["logprobs"]["token_logprobs"]) - truth[range(NEW_TOKENS), choice["token_ids"]]
        )
        allowed.append(peer - truth)
    assert torch.cat(errors).square().mean().sqrt() < 1.5 * torch.cat(allowed).square().mean().sqrt()


SPARSE_AND_RECURRENT = {
    "deepseek_v32": write_v32,
    "deepseek_v4": partial(write_v4, compress_rate_hca=16),
    "deepseek_v41": write_v41,
    **{name: partial(write_hybrid, family=name) for name in ("qwen3_5_moe_text", "qwen4_exp_text")},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", SPARSE_AND_RECURRENT)
def test_sparse_and_recurrent_families_share_experts_between_replicas(family, tmp_path):
    """First one replica is idle, then both are busy."""
    checkpoint, prompts = SPARSE_AND_RECURRENT[family](tmp_path), [random_prompt(n, n) for n in (70, 9, 41)]
    flags = (
        "-dp 2 -ep --device=cpu --max-model-len=200 --max-num-batched-tokens=32 --num-gpu-blocks-override=64"
    )
    with running_server(checkpoint.folder, *EXACT, *flags.split()) as server, ThreadPoolExecutor() as pool:
        ask = partial(logprobs_from, server)
        replies = [ask(prompts[0]), *pool.map(ask, prompts[1:])]
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = checkpoint.logprobs(prompt)[range(len(prompt) - 1), prompt[1:]]
        assert reply[: len(expected)] == pytest.approx(expected.tolist(), abs=1e-3)
