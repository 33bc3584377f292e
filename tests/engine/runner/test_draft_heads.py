"""Each family's draft head, served, against its plain reference."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
import torch

from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.engine.startup import build
from moeserve.errors import StartupError
from moeserve.ipc.protocol import SamplingParams
from moeserve_kernels.ops.step.sampling.reference import gumbel_noise
from tests.support.draft_heads import DRAFTS, HEADS, VOCAB
from tests.support.graphs import counting_replays, pretend_graphs
from tests.support.hub import headers_only, mock_hub
from tests.support.offline import Offline, every_way
from tests.support.runners import EXACT, assert_replies_match, greedy, random_prompt, runner_for, values
from tests.support.server import running_server

NEWEST = ["V4", "V4 DSpark", "V4.1 DSpark", "Flash-Next"]
# So hot that the shared noise makes even a random head's drafts often right.
HOT = 3.0
V4_TENSORS = (
    Path(__file__).parents[4] / "shared/cases/deepseek/deepseek-v4-flash-0731-reap160.headers.json.gz"
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: HEADS[family]().save(tmp_path_factory.mktemp("headed")))


def slowly(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def unpruned_runner(headed):
    with patch.object(build, "LEAST_DRAFT_CHANCE", 0):
        return runner_for(headed.folder, drafts=headed.speculative_config)


def drawing(sampling):
    def choose(logits, position):
        return int(
            (
                logits + sampling.temperature * gumbel_noise(sampling.seed, position, torch.arange(VOCAB))
            ).argmax()
        )

    return choose


def accepted_by_position(engine):
    counts = [stats.accepted_by_position for stats in engine.stats]
    return [sum(each[position] for each in counts if len(each) > position) for position in range(DRAFTS)]


@pytest.mark.parametrize("family", [*NEWEST, "Qwen3.5"])
def test_served_drafts_are_the_references(saved, family):
    """After chunks, a prefix hit, steps that only filled the head's cache, and any number of rejections."""
    headed, seen, choose = saved(family), [], HeadDrafter._choose
    runner = unpruned_runner(headed)
    for pool in runner.pools.by_name.values():
        pool.view(torch.uint8).fill_(255)
    engine = Offline(runner, long_prefill_token_threshold=70, draft_token_budget=1 + DRAFTS)
    start, sampling = random_prompt(133), SamplingParams(14, seed=1, temperature=HOT + 1)

    def step():
        engine.loop.step()
        engine.loop.commit()

    def recording(drafter, logits, *rest):
        seen.append(logits.clone())
        return choose(drafter, logits, *rest)

    with patch.object(HeadDrafter, "_choose", recording):
        for prompt, crowd, cached in (start, 0, False), ([*start[:131], 7], 2, True), (start[:2], 0, False):
            reply = engine.submit(prompt, sampling)
            others = [engine.submit([4 + n], greedy(3)) for n in range(crowd)]
            while not all(other.finish_reason for other in others):
                step()
            while not reply.finish_reason:
                seen.clear()
                step()
                if len(seen) == DRAFTS and reply.token_ids and not reply.finish_reason:
                    expected = torch.stack(list(headed.draft(prompt + reply.token_ids, drawing(sampling))))
                    torch.testing.assert_close(torch.cat(seen), expected, atol=1e-3, rtol=0)
                    if headed.method == "dspark":
                        promised = runner._draft_record.promised[engine.scheduler.running[0].slot]
                        torch.testing.assert_close(
                            promised, torch.stack(headed.confidences), atol=1e-3, rtol=0
                        )
            assert bool(reply.cached_tokens) == cached
    first, _, last = accepted_by_position(engine)
    assert 0 < last < first < sum(stats.drafts for stats in engine.stats)


@pytest.mark.parametrize("family", ["V4", *map(slowly, NEWEST[1:])])
def test_padded_replays_draft_as_eager_steps_do(saved, family):
    runner, choose = unpruned_runner(saved(family)), HeadDrafter._choose

    def logits_of_drafts():
        seen = []

        def recording(drafter, logits, *rest):
            seen.append(logits[0].clone())
            return choose(drafter, logits, *rest)

        with patch.object(HeadDrafter, "_choose", recording):
            Offline(runner).generate([random_prompt(9)], SamplingParams(8, seed=1, temperature=HOT))
        return torch.stack(seen)

    key = GraphKey(2, 1 + DRAFTS)
    with pretend_graphs(runner, [key]), counting_replays(runner) as replays:
        replayed = logits_of_drafts()
    assert replays[key, "draft"]
    torch.testing.assert_close(replayed, logits_of_drafts(), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWEST)
def test_greedy_output_is_the_models_however_it_is_scheduled(saved, family):
    headed, prompt = saved(family), random_prompt(133)
    runner = runner_for(headed.folder, drafts=headed.speculative_config)
    replies = every_way(runner, prompt, greedy(9, logprobs=0, prompt_logprobs=0))
    tokens = replies["alone"].token_ids
    assert tokens == headed.logprobs(prompt + tokens)[len(prompt) - 1 : -1].argmax(dim=1).tolist()
    assert_replies_match(replies, prompt, tokens, headed.logprobs)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"dspark_target_layer_ids": [4, 5, 6]}, "dspark_target_layer_ids"),
        ({"dspark_target_layer_ids": [5, 4, 3]}, "dspark_target_layer_ids"),
        ({"dspark_noise_token_id": VOCAB}, "dspark_noise_token_id"),
        ({"dspark_num_experts_per_tok": 5}, "dspark_num_experts_per_tok"),
        ({"num_nextn_predict_layers": 0}, "no draft head"),
    ],
    ids=str,
)
def test_a_config_that_does_not_describe_a_head_is_refused(saved, change, named):
    headed, overrides = saved("V4.1 DSpark"), json.dumps(change, separators=(",", ":"))
    with pytest.raises(StartupError, match=named):
        runner_for(headed.folder, f"--hf-overrides {overrides}", drafts=headed.speculative_config)


INSPECT_STRICTLY = """
from moeserve.cli import main
from moeserve.models import deepseek_v4

deepseek_v4.UNUSED_TENSORS = ()
for drafts in ["--speculative-config.method", "dspark"], []:
    print("exit", main(["inspect", "us/v4", "--gpu", "H200", *drafts]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not V4_TENSORS.exists(), reason="needs the published tensor list")
def test_dspark_reads_every_published_tensor(tmp_path):
    published = json.loads(gzip.decompress(V4_TENSORS.read_bytes()))
    with mock_hub({"us/v4": headers_only(published["config"], published["tensors"], 46)}, tmp_path) as hub:
        done = hub.python("-c", INSPECT_STRICTLY)
    assert done.stdout.endswith("exit 0\nexit 1\n") and "mtp." in done.stderr, done.stderr


def made_up_text(length, rng):
    """A token mostly follows from the one two back, so no head can guess it without the model's state."""
    tokens = [rng.randrange(16), rng.randrange(16)]
    while len(tokens) < length:
        tokens.append((5 * tokens[-2] + 3) % 16 if rng.random() < 0.9 else rng.randrange(16))
    return [4 + token for token in tokens]


def train(headed, rng):
    optimizer = torch.optim.Adam(headed.parameters(), 2e-3, fused=True)
    for _ in range(240 if headed.method == "dspark" else 120):
        optimizer.zero_grad()
        headed.loss(made_up_text(96, rng)).backward()
        optimizer.step()


def reference_acceptance(headed, prompt, sampling):
    """The steps that the reply takes, and how many of them accept each position."""
    choose, tokens, steps, counts = drawing(sampling), list(prompt), 0, [0] * DRAFTS

    def extend():
        tokens.append(choose(headed.logprobs(tokens)[-1], len(tokens) - 1))
        return tokens[-1]

    extend()
    while len(tokens) < len(prompt) + sampling.max_tokens:
        steps, known = steps + 1, list(tokens)
        for depth, logits in enumerate(headed.draft(known, choose)):
            if choose(logits, len(known) - 1 + depth) != extend():
                break
            counts[depth] += 1
        else:
            extend()
    return steps, counts


@pytest.mark.parametrize("family", ["V3", *(slowly(family) for family in HEADS if family != "V3")])
def test_a_trained_head_is_accepted_as_often_as_its_reference(tmp_path, family):
    """Replies are the same with a head that is wired wrongly, and only its acceptance would show it."""
    headed, rng = HEADS[family](), random.Random(0)
    train(headed, rng)
    engine = Offline(unpruned_runner(headed.save(tmp_path)))
    prompts = [made_up_text(length, rng) for length in (9, 30)]
    samplings = [SamplingParams(40, seed=seed, temperature=0.7) for seed in range(2)]
    engine.generate(prompts, samplings)
    steps, counts = zip(*map(reference_acceptance, [headed] * 2, prompts, samplings), strict=True)
    served = accepted_by_position(engine)
    print(f"{family}: {served} in {sum(steps)} steps")
    assert (sum(stats.drafts for stats in engine.stats), served) == (
        sum(steps),
        torch.tensor(counts).sum(0).tolist(),
    )
    assert served[0] > 0.6 * sum(steps) and served[1] > 0.4 * sum(steps)


TOOL_CALL = r"""start: /[a-z ]{0,5}/ "<tool_call>" call "</tool_call>"
call: %json {"properties": {"n": {"enum": [1, 22, 333]}}, "required": ["n"], "additionalProperties": false,
"type": "object", "x-guidance": {"whitespace_flexible": false}}"""


@pytest.mark.parametrize(
    ("family", "turns"),
    [("Qwen3.5", 6), *(slowly(family, 20) for family in ("Qwen3.5", "Flash-Next", "V4.1 DSpark"))],
)
def test_long_conversations_with_drafts_get_the_tokens_of_a_plain_run(saved, family, turns):
    """Prefix hits restore a slot's state, which drafts, grammars and preemption must all have left right."""
    headed, flags = saved(family), f"{EXACT} --max-model-len 1024 --num-gpu-blocks-override 256"
    tokenizer = headed.folder / "tokenizer.json"
    drafting = Offline(
        runner_for(headed.folder, flags, drafts=headed.speculative_config), tokenizer_file=tokenizer
    )
    plain = Offline(runner_for(headed.folder, flags), prefix_caching=False, tokenizer_file=tokenizer)
    conversations, hits = [[], []], 0
    for turn in range(turns):
        samplings = []
        for index, tokens in enumerate(conversations):
            tokens += random_prompt(3 + turn % 5, seed=2 * turn + index)
            grammar = TOOL_CALL if turn % 4 == index else None
            options = {"temperature": HOT, "logprobs": 0, "grammar": grammar, "stop_token_ids": (1,)}
            samplings.append(SamplingParams(50 if grammar else 12, seed=turn, **options))
        replies = drafting.generate(conversations, samplings, preempt_at=(3,) if turn % 3 == 2 else ())
        expected = plain.generate(conversations, samplings)
        for tokens, reply, right, sampling in zip(conversations, replies, expected, samplings, strict=True):
            assert (reply.token_ids, reply.finish_reason) == (right.token_ids, right.finish_reason)
            assert reply.finish_reason == "stop" or not sampling.grammar
            torch.testing.assert_close(values(reply.logprobs), values(right.logprobs), atol=1e-3, rtol=0)
            tokens += reply.token_ids
            hits += reply.cached_tokens > 0
    assert hits > 1.25 * turns and drafting.preemptions > turns / 4 and all(accepted_by_position(drafting))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("V4.1 DSpark", "-dp 2 -tp 2 -ep"),
        ("V4 DSpark", "-dp 2 -ep"),
        ("V4", "-tp 2"),
        ("Flash-Next", "-dp 2 -ep"),
    ],
)
def test_ranks_draft_together(saved, family, layout):
    headed = saved(family)
    prompts = [random_prompt(length, length) for length in (90, 1, 7, 30)]
    small = "--device=cpu --max-model-len=128 --max-num-batched-tokens=32 --num-gpu-blocks-override=64"
    arguments = *f"{layout} {small} {EXACT}".split(), "--speculative-config", headed.speculative_config

    def complete(prompt):
        body = {"prompt": prompt, "temperature": HOT, "seed": 5, "max_tokens": 16}
        body |= {"ignore_eos": True, "return_token_ids": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()
        return reply.json()["choices"][0]["token_ids"]

    with (
        running_server(headed.folder, *arguments, module="tests.support.drafting_rank") as server,
        ThreadPoolExecutor(4) as pool,
    ):
        replies = [complete(prompts[2]), *pool.map(complete, prompts)]
        metrics = httpx.get(f"{server.url}/metrics").text.splitlines()
    alone = Offline(runner_for(headed.folder))
    expected = alone.generate([prompts[2], *prompts], SamplingParams(16, seed=5, temperature=HOT))
    assert replies == [reply.token_ids for reply in expected]
    accepted = [line for line in metrics if line.startswith("vllm:spec_decode_num_accepted_tokens_total")]
    assert sum(float(line.split()[-1]) for line in accepted) > 0
