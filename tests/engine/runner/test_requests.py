"""What a request may ask of sampling, through the whole engine."""

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moeserve.ipc.protocol import SamplingParams
from tests.support.offline import Offline, every_way
from tests.support.runners import EXACT, greedy, random_prompt, runner_for, values

PROMPT = random_prompt(24)


def reply_to(runner, sampling, prompt=PROMPT):
    return Offline(runner).generate([prompt], sampling)[0]


def test_a_seed_gives_the_same_draws_however_it_is_scheduled(runner):
    sampling = SamplingParams(12, seed=2**62 + 5, top_p=0.9, top_k=50, frequency_penalty=0.5)
    replies = every_way(runner, PROMPT, sampling)
    assert len({tuple(reply.token_ids) for reply in replies.values()}) == 1
    other = reply_to(runner, SamplingParams(12, seed=5, top_p=0.9, top_k=50, frequency_penalty=0.5))
    assert other.token_ids != replies["alone"].token_ids


def test_bias_and_penalties_change_the_choice_but_not_the_logprobs(runner, checkpoint):
    bias = {7: 8.0, PROMPT[3]: 9.0, checkpoint.greedy(PROMPT, 1)[0]: -100.0}
    penalties = {"presence_penalty": 0.7, "frequency_penalty": 0.9, "repetition_penalty": 1.0}
    reply = reply_to(runner, greedy(12, logit_bias=bias, logprobs=3, **penalties))
    logprobs = checkpoint.logprobs(PROMPT + reply.token_ids)[len(PROMPT) - 1 : -1]
    for step, (raw, entry) in enumerate(zip(logprobs, reply.logprobs, strict=True)):
        counts = torch.tensor(reply.token_ids[:step], dtype=torch.long).bincount(minlength=len(raw))
        adjusted = raw - 0.9 * counts - 0.7 * (counts > 0)
        adjusted[list(bias)] += torch.tensor(list(bias.values()))
        token = reply.token_ids[step]
        assert token == adjusted.argmax()
        assert entry.logprob == pytest.approx(float(raw[token]), abs=1e-3)
        assert entry.rank == 1 + (raw > raw[token]).sum()
        assert entry.top_ids == raw.topk(3).indices.tolist()
    assert 1 < reply.token_ids.count(7) < 12


@torch.no_grad()
def test_the_repetition_penalty_is_that_of_transformers(runner, checkpoint):
    prompt = tokens = random_prompt(200)
    for _ in range(6):
        ids = torch.tensor([tokens])
        logits = RepetitionPenaltyLogitsProcessor(1.8)(ids, checkpoint.oracle(ids).logits[:, -1])
        tokens = [*tokens, int(logits.argmax())]
    assert reply_to(runner, greedy(6, repetition_penalty=1.8), prompt).token_ids == tokens[200:]
    assert reply_to(runner, greedy(6), prompt).token_ids != tokens[200:]


@pytest.mark.parametrize("min_tokens", [0, 1, 4])
def test_a_stop_token_waits_for_min_tokens(runner, min_tokens):
    reply = reply_to(runner, greedy(9, logit_bias={1: 100}, stop_token_ids=(1,), min_tokens=min_tokens))
    assert (len(reply.token_ids), reply.token_ids[-1], reply.finish_reason) == (min_tokens + 1, 1, "stop")


def test_a_finished_grammar_overrules_min_tokens(runner, checkpoint):
    engine = Offline(runner, tokenizer_file=checkpoint.folder / "tokenizer.json")
    sampling = SamplingParams(20, grammar='start: "7"', stop_token_ids=(1,), min_tokens=9)
    (reply,) = engine.generate([PROMPT], sampling)
    assert (len(reply.token_ids), reply.finish_reason) == (2, "stop")


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 3e-9},
        {"top_k": 1},
        {"top_p": 1e-300},
        {"min_p": 1.0},
        {"temperature": 1e300, "top_k": 1},
    ],
)
def test_extreme_settings_that_leave_one_token_act_as_greedy(runner, extreme):
    assert reply_to(runner, SamplingParams(5, **extreme)).token_ids == reply_to(runner, greedy(5)).token_ids


@pytest.mark.parametrize(
    "extreme",
    [{"top_k": 2**40}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}, {"min_tokens": 2**40}],
)
def test_other_extreme_settings_finish(runner, extreme):
    assert reply_to(runner, SamplingParams(5, stop_token_ids=(1,), **extreme)).error is None


def test_requests_in_one_batch_each_get_what_they_asked_for(runner):
    samplings = [
        greedy(4, logprobs=5),
        greedy(7),
        SamplingParams(6, seed=1, logprobs=0, prompt_logprobs=2),
        greedy(3, logit_bias={9: 100}, logprobs=10_000),
        greedy(0, prompt_logprobs=0),
    ]
    prompts = [random_prompt(5 + 9 * i, seed=i) for i in range(len(samplings))]
    together = Offline(runner, max_step_tokens=32).generate(prompts, samplings)
    for reply, prompt, sampling in zip(together, prompts, samplings, strict=True):
        alone = reply_to(runner, sampling, prompt)
        assert reply.token_ids == alone.token_ids
        assert [entry.top_ids for entry in reply.logprobs] == [entry.top_ids for entry in alone.logprobs]
        torch.testing.assert_close(values(reply.prompt_logprobs or []), values(alone.prompt_logprobs or []))
    assert [len(reply.logprobs[0].top_ids) for reply in together if reply.logprobs] == [5, 0, 320]


def test_a_slot_forgets_its_last_owner(runner):
    before = reply_to(runner, greedy(5))
    reply_to(runner, SamplingParams(5, logit_bias={9: 100}, logprobs=1, presence_penalty=2))
    assert reply_to(runner, greedy(5)) == before


def test_a_prompt_that_fills_the_context_is_scored_in_slices(runner, checkpoint, monkeypatch):
    monkeypatch.setattr("moeserve.engine.runner.runner.SCORED_AT_ONCE", 50)
    prompt = random_prompt(runner.capacity.max_model_len)
    (reply,) = Offline(runner, max_step_tokens=85).generate([prompt], greedy(0, prompt_logprobs=1))
    expected = checkpoint.logprobs(prompt)[:-1]
    assert (values(reply.prompt_logprobs) - expected[range(len(expected)), prompt[1:]]).abs().max() < 1e-3
    assert [entry.top_ids[0] for entry in reply.prompt_logprobs] == expected.argmax(dim=1).tolist()


def test_logits_that_are_not_finite_fail_one_request(checkpoint):
    runner = runner_for(checkpoint.folder)
    expected = reply_to(runner, greedy(8)).token_ids
    engine = Offline(runner)
    doomed, spared = engine.submit(PROMPT[::-1], greedy(8)), engine.submit(PROMPT, greedy(8))
    engine.loop.step()
    for cache in runner.pools.by_name.values():
        cache[engine.scheduler.running[0].pages[0]] = torch.nan
    engine.finish()
    assert (doomed.finish_reason, spared.token_ids) == ("error", expected)
    assert engine.generate([PROMPT[::-1]], greedy(8))[0].finish_reason == "length"


@torch.no_grad()
@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_processed_logprobs_are_those_after_transformers_processors(checkpoint, temperature):
    runner = runner_for(checkpoint.folder, f"{EXACT} --logprobs-mode processed_logprobs")
    options = {"top_k": 30, "top_p": 0.6, "min_p": 0.05, "repetition_penalty": 1.3, "logit_bias": {9: 2.0}}
    reply = reply_to(runner, SamplingParams(5, temperature=temperature, logprobs=40, **options))
    processors = [RepetitionPenaltyLogitsProcessor(1.3)]
    if temperature:
        processors += [TemperatureLogitsWarper(0.7), MinPLogitsWarper(0.05), TopKLogitsWarper(30)]
        processors.append(TopPLogitsWarper(0.6))
    for step, entry in enumerate(reply.logprobs):
        ids = torch.tensor([PROMPT + reply.token_ids[:step]])
        logits = checkpoint.oracle(ids).logits[:, -1]
        logits[0, 9] += 2
        expected = LogitsProcessorList(processors)(ids, logits)[0].log_softmax(dim=0).clamp(min=-9999)
        assert entry.logprob == pytest.approx(float(expected[reply.token_ids[step]]), abs=1e-3)
        assert entry.top_logprobs == pytest.approx(expected.topk(40).values.tolist(), abs=1e-3)
