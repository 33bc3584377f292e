"""Drafts change how many steps a reply takes, and nothing else."""

import copy
import json
import math
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from moeserve.ipc.protocol import SamplingParams
from moeserve.layers.moe import MixtureOfExperts
from tests.support.checkpoints import write_checkpoint
from tests.support.offline import Offline, every_way
from tests.support.runners import EXACT, assert_replies_match, greedy, random_prompt, runner_for, values
from tests.support.server import running_server

# So few tokens that a random model's drafts are often right.
VOCAB = 8
DEPTH = 2
DRAFTS = {
    "ngram": '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}',
    "mtp": '{"method": "mtp", "num_speculative_tokens": 3}',
}
PROMPT = random_prompt(37, vocab_size=VOCAB)


class Headed:
    """A tiny DeepSeek-V3 whose last layer has become its draft head, and both as transformers runs them."""

    def __init__(self, folder):
        whole = write_checkpoint(
            folder, "deepseek_v3", "float32", vocab_size=VOCAB, num_hidden_layers=DEPTH + 1
        )
        self.folder, self.model = folder, whole.oracle
        self.logprobs, self.greedy = whole.logprobs, whole.greedy
        block = self.model.model.layers.pop(DEPTH)
        self.head = MtpLayer(self.model.config, lambda *_: block, type(block.input_layernorm), DEPTH)
        stored = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "shared_head.norm": "post_norm"}
        tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
        for name, module in stored.items():
            weight = getattr(self.head, module).weight.data
            weight.normal_(float(weight.dim() == 1), 0.1, generator=generator)
            tensors[f"model.layers.{DEPTH}.{name}.weight"] = weight
        save_file(copy.deepcopy(tensors), folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": DEPTH}))

    @torch.no_grad()
    def draft_logits(self, tokens, count):
        """Of each greedy draft after `tokens`. The head's output at one position is its input at the next."""
        base, tokens, logits = self.model.model, list(tokens), []
        hidden = base(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded, positions = (
                base.embed_tokens(torch.tensor([tokens[1:]])),
                torch.arange(1, len(tokens))[None],
            )
            causal = torch.full((len(tokens) - 1,) * 2, -torch.inf).triu(1)[None, None]
            output = self.head(
                embedded, hidden, base.rotary_emb(embedded, positions), causal, positions, None
            )
            hidden = torch.cat((hidden, output[:, -1:]), dim=1)
            logits.append(self.model.lm_head(output[0, -1]))
            tokens.append(int(logits[-1].argmax()))
        return torch.stack(logits)


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return Headed(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def plain(headed):
    return runner_for(headed.folder)


@pytest.fixture(scope="module", params=DRAFTS)
def drafting(request, headed):
    return runner_for(headed.folder, f"{EXACT} --max-num-seqs 64", drafts=DRAFTS[request.param])


def accepted_by_position(engine):
    counts = [stats.accepted_by_position for stats in engine.stats]
    return [sum(each[position] for each in counts if len(each) > position) for position in range(3)]


def test_greedy_output_is_that_of_transformers_however_it_is_scheduled(headed, drafting):
    replies = every_way(drafting, PROMPT, greedy(20, logprobs=0, prompt_logprobs=0))
    assert_replies_match(replies, PROMPT, headed.greedy(PROMPT, 20), headed.logprobs)


@pytest.mark.parametrize("budget", [256, 16], ids=["full drafts", "drafts that shorten"])
def test_every_kind_of_request_gets_the_reply_it_would_without_drafts(plain, drafting, budget):
    samplings = [
        SamplingParams(60, seed=1, temperature=4),
        SamplingParams(31, seed=2, temperature=3, top_k=6, top_p=0.9, logprobs=2),
        SamplingParams(
            40, seed=3, temperature=4, presence_penalty=1, frequency_penalty=0.4, repetition_penalty=1.5
        ),
        SamplingParams(40, seed=4, temperature=4, stop_token_ids=(1, 2), min_tokens=9, logit_bias={3: 2.0}),
        greedy(25, logprobs=1),
        greedy(1),
        SamplingParams(200, seed=5, temperature=4),  # runs into the end of the context
    ]
    prompts = [random_prompt(length, length, VOCAB) for length in (1, 16, 33, 5, 20, 9, 240)]
    engine = Offline(drafting, max_step_tokens=64, num_pages=22, draft_token_budget=budget)
    for reply, expected in zip(
        engine.generate(prompts, samplings), Offline(plain).generate(prompts, samplings), strict=True
    ):
        assert (reply.token_ids, reply.finish_reason) == (expected.token_ids, expected.finish_reason)
        torch.testing.assert_close(values(reply.logprobs), values(expected.logprobs), atol=1e-4, rtol=0)
    assert all(accepted_by_position(engine)[:2])


def test_only_the_guessable_reply_sends_its_drafts_to_the_experts(headed):
    """A random head never guesses a greedy token, and shared noise decides a very hot one."""
    samplings, prompts = [SamplingParams(120, seed=1, temperature=100), greedy(30)], [[4], [5]]
    flags = f'{EXACT} --load-format dummy --hf-overrides {{"vocab_size":320}}'
    plain, drafting = (
        Offline(runner_for(headed.folder, flags, drafts=each)) for each in (None, DRAFTS["mtp"])
    )
    routed, route = [], MixtureOfExperts.routed

    def counting(experts, x, batch):
        rows, routing = route(experts, x, batch)
        if len(batch.token_slots) == 8:
            routed.append((routing.experts >= 0).any(dim=1).view(2, 4).sum(dim=1).tolist())
        return rows, routing

    with patch.object(MixtureOfExperts, "routed", counting):
        assert drafting.generate(prompts, samplings) == plain.generate(prompts, samplings)
    assert routed[0] == [4, 4] and [4, 1] in routed


def test_a_slots_last_owner_leaves_no_drafts_behind(headed):
    """When the load falls, a step verifies more drafts than the one before it made."""
    runner = runner_for(headed.folder, drafts=DRAFTS["mtp"])
    first, second = (Offline(runner, draft_token_budget=4) for _ in range(2))
    for engine in first, second:
        engine.generate([PROMPT[:5], PROMPT[5:9], PROMPT[9:12]], [greedy(12), greedy(3), greedy(3)])
    assert accepted_by_position(first) == accepted_by_position(second)


def test_the_sampled_distribution_is_the_models_own(headed, drafting):
    """The second token is where a draft is first accepted or replaced, and the third may follow one."""
    count, prompt, temperature = 400, [4, 5, 6, 7, 4, 0, 1, 2, 3], 2.5
    engine = Offline(drafting)
    samplings = [SamplingParams(3, seed=seed, temperature=temperature) for seed in range(count)]
    tokens = torch.tensor([reply.token_ids for reply in engine.generate([prompt] * count, samplings)])
    assert 20 < accepted_by_position(engine)[0] < count

    pairs = torch.cartesian_prod(torch.arange(VOCAB), torch.arange(VOCAB))
    with torch.no_grad():
        logits = headed.model(torch.cat((torch.tensor(prompt).expand(len(pairs), -1), pairs), dim=1)).logits
    first, second, third = (
        (logits[:, -3:] / temperature).softmax(dim=-1).view(VOCAB, VOCAB, 3, VOCAB).unbind(2)
    )
    joint = first[0, 0, :, None, None] * second[:, 0, :, None] * third
    for place, shares in (1, joint.sum((0, 2))), (2, joint.sum((0, 1))):
        observed, expected = tokens[:, place].bincount(minlength=VOCAB), count * shares
        assert ((observed - expected) ** 2 / expected).sum() < VOCAB - 1 + 4 * math.sqrt(2 * (VOCAB - 1))


def test_the_heads_drafts_are_those_of_transformers_own_layer(headed, monkeypatch):
    runner = runner_for(headed.folder, drafts=DRAFTS["mtp"])
    engine, seen = Offline(runner, long_prefill_token_threshold=7, draft_token_budget=4), []
    monkeypatch.setattr(
        "moeserve.models.deepseek_v3.DeepseekMtpHead.logits",
        lambda head, hidden: seen.append(head.output(hidden)) or seen[-1],
    )
    # The second shares two pages with the first, but not the token that the head's last row in them looks at.
    for prompt, cached in (PROMPT, 0), ([*PROMPT[:32], 0, 1], 16):
        # While the others run nothing is drafted, and the head only fills its cache.
        reply, *others = (engine.submit(each, greedy(n)) for each, n in ((prompt, 14), ([4], 4), ([5], 4)))
        while not all(other.finish_reason for other in others):
            engine.loop.step()
            engine.loop.commit()
        engine.loop.step()
        while not reply.finish_reason:
            engine.loop.step()
            engine.loop.commit()
            if reply.token_ids and not reply.finish_reason:
                expected = headed.draft_logits(prompt + reply.token_ids, 3)
                torch.testing.assert_close(torch.cat(seen[-3:]), expected, atol=1e-3, rtol=0)
        assert reply.cached_tokens == cached


def test_drafts_keep_to_a_grammar(checkpoint, runner):
    drafting = runner_for(checkpoint.folder, drafts=DRAFTS["ngram"])
    grammars = ['start: ("12" | "345")+ "!"', None, "start: /(0[12]){12}/"]
    samplings = [SamplingParams(30, seed=1, grammar=grammar, stop_token_ids=(1,)) for grammar in grammars]
    prompts = [random_prompt(9, seed) for seed in range(3)]
    engines = [
        Offline(each, tokenizer_file=checkpoint.folder / "tokenizer.json") for each in (drafting, runner)
    ]
    with_drafts, without = (engine.generate(prompts, samplings) for engine in engines)
    assert with_drafts == without
    assert (len(without[2].token_ids), without[2].finish_reason) == (25, "stop")
    assert all(accepted_by_position(engines[0])[:2])


@pytest.mark.parametrize("flags", ["-dp 2 -ep", pytest.param("-dp 2 -tp 2 -ep", marks=pytest.mark.slow)])
def test_the_head_drafts_on_ranks_that_share_experts(headed, flags):
    prompts = [random_prompt(length, length, VOCAB) for length in (90, 1, 7, 30, 2)]
    small = "--device=cpu --max-model-len=128 --max-num-batched-tokens=32 --num-gpu-blocks-override=64"
    arguments = *f"{flags} {small} {EXACT}".split(), "--speculative-config", DRAFTS["mtp"]

    def complete(prompt):
        body = {
            "prompt": prompt,
            "temperature": 0,
            "max_tokens": 12,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()
        return reply.json()["choices"][0]["token_ids"]

    with running_server(headed.folder, *arguments) as server, ThreadPoolExecutor(5) as pool:
        replies = [complete(prompts[2]), *pool.map(complete, prompts)]
        metrics = httpx.get(f"{server.url}/metrics").text
    assert replies == [headed.greedy(prompt, 12) for prompt in (prompts[2], *prompts)]
    assert "vllm:spec_decode_num_accepted_tokens_per_pos_total" in metrics


@pytest.mark.parametrize(
    ("method", "forced", "rates"),
    [
        ("mtp", {"synthetic_acceptance_length": 2.4}, [1, 0.4, 0]),
        ("ngram", {"synthetic_acceptance_rates": [0.8, 0.5, 0.3]}, [0.8, 0.5, 0.3]),
    ],
)
def test_acceptance_can_be_forced(headed, caplog, method, forced, rates):
    config = json.dumps(json.loads(DRAFTS[method]) | forced | {"rejection_sample_method": "synthetic"})
    runner = runner_for(headed.folder, f"{EXACT} --max-num-seqs 32", drafts=config)
    engine = Offline(runner)
    replies = engine.generate([[4]] * 32, greedy(50))
    steps = sum(stats.drafts for stats in engine.stats)
    assert [count / steps for count in accepted_by_position(engine)] == pytest.approx(rates, abs=0.06)
    assert len({tuple(reply.token_ids) for reply in replies}) > 16  # each verified drafts of its own
    assert "MEANINGLESS" in caplog.text


@pytest.mark.parametrize("method", DRAFTS)
def test_steps_are_timed_at_start_up_and_leave_nothing_behind(headed, method):
    runner = runner_for(headed.folder, drafts=DRAFTS[method], timed=True)
    timed = {(cost.num_drafts, cost.decodes) for cost in runner.capacity.step_costs if cost.seconds > 0}
    assert timed == {(n, count) for n in (0, 1, 3) for count in (1, 2, 4, 8) if count * (1 + n) <= 16}
    assert Offline(runner).generate([PROMPT], greedy(20))[0].token_ids == headed.greedy(PROMPT, 20)
