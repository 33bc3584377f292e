"""The draft heads of the families with hyper-connections, at their published widths, on a GPU."""

import json
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace

from moeserve.checkpoint.dummy import DummyWeights
from moeserve.engine.runner.drafts import HeadDrafter
from moeserve.ipc.protocol import SamplingParams
from moeserve.layers.vocabulary import MOST_RESCORED
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.draft_pruning import PrunerSpec
from tests.models import test_deepseek_full_width as deepseek
from tests.models import test_qwen_full_width as qwen
from tests.support.exposing import FP8, poison, write_config
from tests.support.offline import Offline
from tests.support.runners import (
    assert_errors_near_the_references,
    assert_graphs_equal_eager_steps,
    greedy,
    random_prompt,
    runner_for,
)

pytestmark = pytest.mark.gpu

(V4, V4_FORMAT), (V41, V41_FORMAT) = deepseek.FAMILIES["V4"], deepseek.FAMILIES["V4.1"]
DSPARK = {"dspark_noise_token_id": 8000, "num_nextn_predict_layers": 3, "n_routed_experts": 8}
V41_DSPARK = {"dspark_target_layer_ids": [1, 2, 3], "dspark_num_experts_per_tok": 3}
FLASH_NEXT_FORMAT = FP8 | {"modules_to_not_convert": [*qwen.ALL_BUT_EXPERTS, "mtp.fc_*"]}
# The config, its quantisation, the drafts, and the cache's type.
FAMILIES = {
    "V4-MTP": (V4, V4_FORMAT, ("mtp", 3), "fp8"),
    "V4-DSpark": (V4 | DSPARK | {"dspark_target_layer_ids": [0, 1, 2]}, V4_FORMAT, ("dspark", 7), "auto"),
    "V41-DSpark": (V41 | DSPARK | V41_DSPARK, V41_FORMAT, ("dspark", 5), "fp8"),
    "Flash-Next": (qwen.FLASH_NEXT, FLASH_NEXT_FORMAT, ("mtp", 3), "auto"),
}
FLAGS = (
    "--load-format dummy --max-model-len 4096 --max-num-seqs 4 --block-size 128 --num-gpu-blocks-override 80"
)


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    config, quantization, (method, count), cache = FAMILIES[request.param]
    folder = write_config(tmp_path_factory.mktemp("headed"), config, quantization)
    drafts = json.dumps({"method": method, "num_speculative_tokens": count})

    weights = qwen.Remembering if config is qwen.FLASH_NEXT else DummyWeights

    def build(flags, target=None, timed=False):
        with patch("moeserve.loader.model_loader.DummyWeights", weights):
            return runner_for(
                folder, f"{FLAGS} --kv-cache-dtype {cache} {flags}", "cuda", target, drafts, timed
            )

    crowded = "--max-num-batched-tokens 2048 --max-num-seqs 200 --num-gpu-blocks-override 256"
    runner = build(crowded, timed=True)
    assert {cost.num_drafts for cost in runner.capacity.step_costs} == set(runner.capacity.draft_lengths)
    runner.capacity = replace(runner.capacity, step_costs=())  # so that runs take the same steps
    return runner, build


def draft_logits(runner):
    """Tokens and drafts follow a script, so that every runner takes the same steps, with some rejections."""
    seen, vocab = [], runner.vocab_size

    def token(_, rows):
        return (rows.positions * 7919 + rows.slots) % vocab * (rows.slots != 0)

    def draft(drafter, logits, slots, positions, state):
        seen.append(logits[slots != 0].float().cpu())
        return (positions * 7919 + slots + (positions % 5 == 0)) % vocab * (slots != 0)

    poison(runner)
    engine = Offline(runner, max_step_tokens=1500)
    with (
        patch.object(runner, "graphs", {}),
        patch("moeserve.layers.vocabulary.MOST_RESCORED", 0),  # FP4's noise would hide the head's own errors
        patch.object(runner._parts.sampler, "choose", token),
        patch.object(HeadDrafter, "_choose", draft),
        patch.object(runner._parts.pruner, "spec", PrunerSpec(runner.capacity.max_drafts, least_chance=0)),
    ):
        for length in 1, 130, 2300:
            engine.submit(random_prompt(length, length, vocab), greedy(24))
        while engine.busy:
            engine.loop.step()
            engine.loop.commit()
    assert all(
        map(
            any, zip(*(stats.accepted_by_position[:3] for stats in engine.stats if stats.drafts), strict=True)
        )
    )
    return torch.cat(seen)


def test_its_drafts_match_the_references(served):
    runner, build = served
    plain, eager = Target(torch.device("cuda")), "--enforce-eager --max-num-batched-tokens 1500"
    oracles = [draft_logits(build(eager, target)) for target in (plain, plain.exact())]
    assert_errors_near_the_references(draft_logits(runner), *oracles)


@pytest.mark.parametrize("served", ["Flash-Next"], indirect=True)
def test_a_few_drafts_get_the_models_own_best_scores(served):
    parts = served[0]._parts
    if not (target := parts.sampler.target).runs_hopper_kernels:
        pytest.skip("needs Hopper")
    hidden = probe_rows(target, MOST_RESCORED, qwen.FLASH_NEXT["hidden_size"])
    ours, exact = parts.drafter._head.output(hidden), parts.model.head(hidden)
    assert not torch.allclose(ours, exact, rtol=1e-2)
    torch.testing.assert_close(ours.amax(dim=1), exact.amax(dim=1), rtol=1e-3, atol=0)


def test_graph_replay_equals_eager_mode(served):
    """Replies do not show drafts, so acceptance is compared too. Hot sampling makes it frequent."""
    runner, _ = served
    assert_graphs_equal_eager_steps(runner)

    def acceptance():
        engine = Offline(runner, draft_token_budget=runner.capacity.draft_token_budget)
        for seed, length in enumerate((3, 200, 40, *range(1, 98), *range(1, 98))):
            engine.submit(
                random_prompt(length, seed, runner.vocab_size),
                SamplingParams(60 - seed // 4, seed, temperature=3),
            )
        while engine.busy:
            engine.loop.step()
            engine.loop.commit()
        return [stats.accepted_by_position for stats in engine.stats]

    replayed = acceptance()
    assert sum(map(sum, replayed)) > 200
    with patch.object(runner, "graphs", {}):
        assert acceptance() == replayed
