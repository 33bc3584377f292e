"""The whole engine on its fast kernels, against the torch references on the same weights.

To cover another family or format, add a line to MODELS.
"""

import random
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from moeserve.config import ModelSettings
from moeserve.ipc.protocol import SamplingParams
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import ERROR_RATIO, Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.runtime.cuda import launch
from tests.support import interpreter
from tests.support.checkpoints import forward_logprobs
from tests.support.cuda_emulator import EmulatedKernel
from tests.support.exposing import (
    DEEPSEEK_V3,
    FP8,
    NARROW_QWEN3,
    QWEN3,
    exposing_weights,
    poison,
    write_config,
)
from tests.support.offline import Offline
from tests.support.runners import assert_graphs_equal_eager_steps, greedy, random_prompt, runner_for

TOP = 20
ROOMY = (
    "--load-format dummy --max-model-len 1024 --max-num-batched-tokens 2048 --num-gpu-blocks-override 2048"
)


class Case(NamedTuple):
    config: dict
    quantization: dict | None = None
    quantize_while_loading: str | None = None
    drafts: str = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}'


MTP = '{"method": "mtp", "num_speculative_tokens": 2}'
MODELS = [
    pytest.param(Case(QWEN3, FP8), id="qwen3-fp8", marks=pytest.mark.gpu),
    pytest.param(Case(QWEN3, None, "nvfp4"), id="qwen3-nvfp4", marks=pytest.mark.gpu),
    pytest.param(Case(QWEN3 | {"num_hidden_layers": 2}), id="qwen3-bf16", marks=pytest.mark.gpu),
    pytest.param(Case(DEEPSEEK_V3, FP8, drafts=MTP), id="deepseek-fp8", marks=pytest.mark.gpu),
    pytest.param(Case(NARROW_QWEN3, FP8), id="narrow-fp8", marks=pytest.mark.slow),
]
FAULTS = {
    "a norm's weight is dropped": lambda name, x: (
        x * (x == 1000) if name.endswith("0.input_layernorm.weight") else x
    ),
    "experts take the wrong scale": lambda name, x: (
        x * 2 if "1.mlp.experts" in name and "up_proj" in name else x
    ),
    "two heads change places": lambda name, x: (
        torch.cat((x[:, 128:256], x[:, :128], x[:, 256:]), 1) if name.endswith("0.self_attn.o_proj") else x
    ),
}


class Subject:
    def __init__(self, case, folder, target):
        self.case, self.target = case, target
        self.folder = write_config(folder, case.config, case.quantization)
        self.on_gpu = target.device.type == "cuda"
        plain = Target(target.device)  # no fast kernel accepts it on a GPU
        self.reference, self.exact = self._load(plain), self._load(plain.exact())
        self.runner = self.build()

    def build(self, flags="", fault=None, drafts=None):
        target = replace(self.target, deterministic="--deterministic" in flags)
        if self.case.quantize_while_loading:
            flags += f" --quantization {self.case.quantize_while_loading}"
        flags = f"{ROOMY} --max-num-seqs {260 if self.on_gpu else 4} {flags}"
        with exposing_weights(self.folder, fault):
            return runner_for(self.folder, flags, target.device, target, drafts)

    def prompts(self, lengths):
        return [random_prompt(length, i, self.case.config["vocab_size"]) for i, length in enumerate(lengths)]

    def error_ratios(self, runner, lengths=(700, 64, 65, 1, 130)):
        """Its logprobs' error against float32 over the reference's: in prompts, and in decodes."""
        prompts = self.prompts(lengths if self.on_gpu else [21, 5, 2])
        poison(runner)
        engine = Offline(runner, max_step_tokens=400 if self.on_gpu else 16)
        replies = engine.generate(
            prompts, greedy(48 if self.on_gpu else 5, logprobs=TOP, prompt_logprobs=TOP)
        )
        assert [reply.error for reply in replies] == [None] * len(prompts)
        errors = torch.zeros(2, 2)
        for prompt, reply in zip(prompts, replies, strict=True):
            entries, tokens = reply.prompt_logprobs + reply.logprobs, (prompt + reply.token_ids)[:-1]
            ids = torch.tensor([entry.top_ids for entry in entries])
            ours = torch.tensor([entry.top_logprobs for entry in entries])
            reference, truth = (
                forward_logprobs(loaded, tokens, self.target.device).gather(1, ids)
                for loaded in (self.reference, self.exact)
            )
            squares = (torch.stack((ours, reference)) - truth).square()
            errors += torch.stack(
                (squares[:, : len(prompt) - 1].sum((1, 2)), squares[:, len(prompt) - 1 :].sum((1, 2)))
            )
        ratios = (errors[:, 0] / errors[:, 1]).sqrt().tolist()
        print(f"error ratios in prompts and decodes: {ratios}")
        return ratios

    def _load(self, target):
        quantization = self.case.quantize_while_loading
        settings = ModelSettings(str(self.folder), load_format="dummy", quantization=quantization)
        with exposing_weights(self.folder):
            return load_model(settings, Selector(target))


@pytest.fixture(scope="module", params=MODELS)
def subject(request, tmp_path_factory, device):
    target = Target.detect(device)
    with pytest.MonkeyPatch.context() as patch:
        if device != "cuda":
            interpreter.mend()
            target = replace(target, capability=89, num_sms=4)
            patch.setattr(
                "moeserve_kernels.core.selection.mismatch", lambda *_: None
            )  # it would take many minutes
            patch.setattr(launch, "LoadedKernel", EmulatedKernel)
            patch.setattr(CublasLinear, "refusal", lambda *_: "is not interpreted")
        yield Subject(request.param, tmp_path_factory.mktemp("model"), target)


@pytest.fixture
def on_gpu(subject):
    if not subject.on_gpu:
        pytest.skip("needs a GPU")


def test_the_error_is_within_bounds_with_unused_memory_full_of_nan(subject):
    assert all(ratio <= ERROR_RATIO for ratio in subject.error_ratios(subject.runner))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_that_check(subject, fault):
    ratios = subject.error_ratios(subject.build("--enforce-eager", FAULTS[fault]), lengths=[200])
    assert not all(ratio <= ERROR_RATIO for ratio in ratios)


def test_verifying_drafts_is_as_accurate(subject):
    assert all(
        ratio <= ERROR_RATIO
        for ratio in subject.error_ratios(subject.build(drafts=subject.case.drafts), (200, 63, 1))
    )


@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_graph_replay_equals_eager_mode(subject, on_gpu, drafts, monkeypatch):
    runner = subject.build(drafts=subject.case.drafts) if drafts else subject.runner
    assert runner.graphs

    def replies():
        results = []
        for count, logprobs in (1, None), (3, None), (3, 2), (41, None), (200, 1):
            poison(runner)
            engine = Offline(runner, draft_token_budget=128)
            samplings = [
                SamplingParams(12, seed=i, temperature=i % 2, top_p=0.9, logprobs=logprobs)
                for i in range(count)
            ]
            answers = [
                engine.submit(*pair) for pair in zip(subject.prompts([70] * count), samplings, strict=True)
            ]
            while engine.busy:  # without overlap, since what is planned would depend on timing
                engine.loop.step()
                engine.loop.commit()
            assert all(len(answer.token_ids) == 12 for answer in answers)
            results.append((answers, runner.state.tables.history[1 : count + 1, : 70 + 12].tolist()))
        return results

    assert_graphs_equal_eager_steps(runner)
    replayed = replies()
    monkeypatch.setattr(runner, "graphs", {})
    assert replies() == replayed


def differing_tries(subject, runner, tries):
    """One request among random others, under random scheduling: the tries in which it differs from alone."""
    rng = random.Random(0)
    prompt, *others = subject.prompts([333, *(rng.randint(1, 90) for _ in range(256))])
    sampling = SamplingParams(8, seed=1, top_p=0.9, logprobs=3)
    (alone,) = Offline(runner).generate([prompt], sampling)
    for attempt in range(tries):
        engine = Offline(
            runner,
            max_step_tokens=rng.choice([300, 777, 2048]),
            long_prefill_token_threshold=rng.choice([0, 37, 200]),
        )
        if attempt % 3 == 0:  # leaves a prefix to hit
            engine.generate([prompt[: rng.randint(65, 333)]], greedy(1))
        prompts = rng.sample(others, rng.choice([1, 3, 16, rng.randint(1, 256)]))
        samplings = [greedy(rng.randint(1, 12)) for _ in prompts]
        place = rng.randint(0, len(prompts))
        prompts.insert(place, prompt)
        samplings.insert(place, sampling)
        reply = engine.generate(prompts, samplings, preempt_at=[rng.randint(1, 12)] * (attempt % 2))[place]
        if (reply.token_ids, reply.logprobs) != (alone.token_ids, alone.logprobs):
            yield attempt


def test_deterministic_mode_gives_the_same_bits_in_any_company(subject, on_gpu):
    assert list(differing_tries(subject, subject.build("--deterministic"), 100)) == []


def test_that_check_fails_without_the_flag(subject, on_gpu):
    assert next(differing_tries(subject, subject.runner, 100), None) is not None
