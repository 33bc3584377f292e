"""The choice of draft lengths, on a simulated clock."""

import random
from collections import deque
from itertools import accumulate, takewhile
from operator import mul
from unittest.mock import patch

import pytest
import torch
from msgspec.structs import replace
from torch.nn.functional import one_hot

from moeserve.engine.draft_lengths import DraftLengths, StepCosts
from moeserve.engine.interface import StepShape
from moeserve.layers.decoder import DecoderOutput
from moeserve.models.base import Model, ModelConfig
from moeserve.scheduler.plan import Capacity, StepCost, StepPlan, StepResult
from tests.support.offline import Offline
from tests.support.runners import greedy, toy_runner

MOST = 7
LAG = 2  # steps that are planned, or whose length is agreed, before a result is in


def seconds(running, length, draft_cost):
    return (1 + running / 64) * (1 + draft_cost * length)


def lengths_for(draft_cost, budget=4096, inflated=None):
    """Start-up found steps with `inflated` drafts to take three times what they do."""
    sizes = [(length, running) for length in (0, 1, 3, 7) for running in (1, 16, 256)]
    costs = tuple(
        StepCost(n, running, seconds(running, n, draft_cost) * (3 if n == inflated else 1))
        for n, running in sizes
    )
    return DraftLengths(Capacity(16, 1, 256, 4096, 4096, max_drafts=MOST, step_costs=costs), budget)


def speedup(lengths, running, draft_cost, chances, steps, slowdown=1):
    """As with a head, a step can accept only as many drafts as the step before it verified."""
    rng, results, made, tokens, clock = random.Random(0), deque(), 0, 0, 0.0
    for _ in range(steps):
        length = lengths.choose(running)
        offered, made = chances[: min(length, made)], length
        runs = [len(list(takewhile(lambda chance: rng.random() < chance, offered))) for _ in range(running)]
        plan = StepPlan(decode_slots=list(range(running)), num_drafts=length)
        taken = seconds(running, length, draft_cost) * slowdown
        measured = taken * (10 if rng.random() < 0.02 else rng.uniform(0.97, 1.03))
        result = StepResult([[0] * (1 + run) for run in runs])
        results.append((plan, StepShape(plan.num_tokens, True, length), result, measured))
        if len(results) > LAG:
            lengths.note(*results.popleft())
        tokens, clock = tokens + running + sum(runs), clock + taken / slowdown
    return tokens / clock / (running / seconds(running, 0, draft_cost))


def best_speedup(draft_cost, chances):
    tokens = list(accumulate(accumulate(chances, mul), initial=1))
    return max(tokens[length] / (1 + draft_cost * length) for length in (0, 1, 3, 7))


@pytest.mark.parametrize("running", [1, 40])
@pytest.mark.parametrize("draft_cost", [0.05, 0.15, 0.4, 0.8])
@pytest.mark.parametrize(
    "chances", [[0] * MOST, [0.4] * MOST, [0.8] * MOST, [1, 1, 0.5, 0, 0, 0, 0], [0.3] + [0.9] * 6], ids=str
)
def test_it_comes_near_the_best_fixed_length(running, draft_cost, chances):
    reached = speedup(lengths_for(draft_cost), running, draft_cost, chances, 2000)
    assert reached > (0.9 if any(chances) else 0.95) * best_speedup(draft_cost, chances)


@pytest.mark.parametrize("running", [1, 40])
def test_it_finds_out_when_drafts_become_good(running):
    lengths, good = lengths_for(0.15), [0.9] * MOST
    speedup(lengths, running, 0.15, [0] * MOST, 500)
    assert speedup(lengths, running, 0.15, good, 1000) > 0.8 * best_speedup(0.15, good)


@pytest.mark.parametrize(
    ("chance", "draft_cost", "inflated"), [(0.95, 0.1, 7), (0.6, 0.25, 1), (0.2, 0.6, 0)]
)
def test_the_best_length_is_found_though_start_up_mistimed_it(chance, draft_cost, inflated):
    lengths, chances = lengths_for(draft_cost, inflated=inflated), [chance] * MOST
    speedup(lengths, 40, draft_cost, chances, 3000)
    assert speedup(lengths, 40, draft_cost, chances, 1000) > 0.95 * best_speedup(draft_cost, chances)


@pytest.mark.parametrize("costs", [(0.05, 0.9), (0.9, 0.05)], ids=["drafts get dearer", "drafts get cheaper"])
def test_it_follows_contexts_that_grow_and_shrink(costs):
    """Each draft of sparse attention reads its own keys, while dense attention's share them."""
    (short, long), chances = costs, [0.7] * MOST
    lengths = lengths_for(short)
    for draft_cost, slowdown in (long, 4), (short, 1):
        speedup(lengths, 40, draft_cost, chances, 5000, slowdown)
        reached = speedup(lengths, 40, draft_cost, chances, 1000, slowdown)
        assert reached > 0.95 * best_speedup(draft_cost, chances)


def test_a_length_that_is_a_little_better_is_kept():
    """Its gain is about the margin, and each return to it would verify drafts that were never made."""
    chances, draft_cost = [0.8] * MOST, 0.121
    lengths = lengths_for(draft_cost)
    with patch.object(lengths, "note", wraps=lengths.note) as note:
        speedup(lengths, 32, draft_cost, chances, 1000)
    assert sum(call.args[0].num_drafts == MOST for call in note.call_args_list) > 750


def test_a_lone_requests_unlucky_runs_do_not_shorten_its_drafts():
    """Three drafts are 6% better than one, and it has few tries to tell by."""
    lengths = lengths_for(0.2)
    with patch.object(lengths, "note", wraps=lengths.note) as note:
        speedup(lengths, 1, 0.2, [0.645] * MOST, 2000)
    assert sum(call.args[0].num_drafts == 3 for call in note.call_args_list) > 1400


def test_the_budget_caps_it():
    lengths = lengths_for(0.01, budget=64)
    assert [lengths.choose(running) for running in (0, 8, 9, 16, 32, 33)] == [7, 7, 3, 3, 1, 0]


class Reciting(Model):
    """Counts upwards, but repeats its last five tokens from position 100 to 200."""

    config_class = ModelConfig

    def __init__(self, config, build):
        self.vocab_size = config.vocab_size

    def embed(self, token_ids):
        return token_ids

    def decoder(self, _, batch, taps):
        following = batch.positions + 1
        tokens = torch.where((following >= 100) & (following < 200), 95 + following % 5, following)
        return DecoderOutput(tokens[:, None], tokens, taps)

    def logits(self, hidden):
        return one_hot(hidden[:, 0].long(), self.vocab_size).float()

    decoder.sliding = None


def test_lookup_is_verified_only_while_the_reply_copies(tmp_path):
    runner = toy_runner(tmp_path, Reciting, 300, drafts='{"method": "ngram", "num_speculative_tokens": 7}')
    costs = tuple(StepCost(length, 1, seconds(1, length, 0.2)) for length in (0, 1, 3, 7))
    runner.capacity = replace(runner.capacity, step_costs=costs)
    engine = Offline(runner)
    with patch.object(StepCosts, "note"), patch("moeserve.engine.draft_lengths.TRIAL_SHARE", 0):  # no clock
        (reply,) = engine.generate([[0]], greedy(250))
    assert reply.token_ids[98:106] == [99, 95, 96, 97, 98, 99, 95, 96]
    lengths = [stats.draft_tokens for stats in engine.stats]
    assert not any(lengths[:100] + lengths[-25:]) and max(lengths) == 7
    assert len(lengths) < 100 + 30 + 50
