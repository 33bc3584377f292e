"""The choice of draft lengths, on a simulated clock."""

import random
from collections import deque
from itertools import accumulate, takewhile
from operator import mul

import pytest

from moeserve.engine.draft_lengths import DraftLengths
from moeserve.scheduler.plan import Capacity, StepCost

MOST = 7
LAG = 2  # steps that are planned, or whose length is agreed, before a result is in


def seconds(running, length, draft_cost):
    return (1 + running / 64) * (1 + draft_cost * length)


def lengths_for(draft_cost, budget=4096):
    sizes = [(length, running) for length in (0, 1, 3, 7) for running in (1, 16, 256)]
    costs = tuple(StepCost(n, running, seconds(running, n, draft_cost)) for n, running in sizes)
    return DraftLengths(Capacity(16, 1, 256, 4096, 4096, max_drafts=MOST, step_costs=costs), budget)


def speedup(lengths, running, draft_cost, chances, steps):
    """As with a head, a step can accept only as many drafts as the step before it verified."""
    rng, results, made, tokens, clock = random.Random(0), deque(), 0, 0, 0.0
    for _ in range(steps):
        length = lengths.choose(running)
        offered, made = chances[: min(length, made)], length
        runs = [len(list(takewhile(lambda chance: rng.random() < chance, offered))) for _ in range(running)]
        results.append(
            (length, running * (length > 0), [sum(run > n for run in runs) for n in range(length)])
        )
        if len(results) > LAG:
            lengths.note(*results.popleft())
        tokens, clock = tokens + running + sum(runs), clock + seconds(running, length, draft_cost)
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


def test_the_budget_caps_it():
    lengths = lengths_for(0.01, budget=64)
    assert [lengths.choose(running) for running in (0, 8, 9, 16, 32, 33)] == [7, 7, 3, 3, 1, 0]
