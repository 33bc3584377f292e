"""Where models with recurrent state or windows get their hits, and what the snapshots cost in steps."""

import pytest

from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_runner import FakeRunner
from tests.support.offline import Offline

ONCE = SamplingParams(1)
PAGE = 16


def stateful(**capacity):
    runner = FakeRunner(**{"has_slot_state": True, "num_snapshots": 32, "max_step_tokens": 4096} | capacity)
    return runner, Offline(runner)


def text(length, first=0):
    return [first, *(index % 251 for index in range(1, length))]


def hit(engine, prompt, **options):
    return engine.generate([prompt], ONCE, **options)[0].cached_tokens


def computed(engine):
    return sum(stats.tokens for stats in engine.stats)


@pytest.mark.parametrize("head", [{}, {"max_drafts": 1, "rows_look_ahead": True}])
@pytest.mark.parametrize("dropped", [0, 1, 4, PAGE])
def test_a_next_turn_hits_within_two_pages_at_every_length(dropped, head):
    _, engine = stateful(**head)
    for length in range(100, 100 + PAGE):
        first = text(length, length)
        hit(engine, first)
        shared = length - dropped
        assert shared - 2 * PAGE <= hit(engine, first[:shared] + [300] * 50) <= shared


def test_a_regenerated_turn_hits_within_two_pages_at_every_length():
    _, engine = stateful()
    for length in range(100, 100 + PAGE):
        assert [hit(engine, text(length, length)) >= length - 2 * PAGE for _ in range(2)] == [False, True]


def test_a_declared_prefix_hits_from_the_second_request():
    _, engine = stateful()
    assert [hit(engine, text(70) + [tail] * 90, shared_prefix=70) for tail in (1, 2)] == [0, 64]


def test_any_other_branch_point_hits_from_its_second_use():
    _, engine = stateful()
    assert [hit(engine, text(70) + [tail] * 90) for tail in (1, 2, 3)] == [0, 0, 64]


def test_a_burst_computes_its_prefix_once():
    _, engine = stateful()
    replies = engine.generate([text(400) + [tail] * 100 for tail in range(12)], ONCE)
    assert [reply.cached_tokens for reply in replies] == [0] + [400] * 11
    assert computed(engine) == 400 + 12 * 100


@pytest.mark.parametrize(("declared", "times"), [(400, 1), (0, 2)])
def test_a_burst_whose_first_request_is_already_running(declared, times):
    _, engine = stateful()
    for tail in range(12):
        engine.submit(text(400) + [tail] * 100, ONCE, shared_prefix=declared)
        if tail == 0:
            engine.loop.step()
    engine.finish()
    assert computed(engine) == times * 400 + 12 * 100


@pytest.mark.parametrize("page_size", [16, 64])
def test_prompts_that_share_nothing_take_one_step(page_size):
    runner, engine = stateful(page_size=page_size)
    engine.generate([text(1024, first) for first in range(4)], ONCE)
    assert runner.steps == 1
    assert hit(engine, text(1024, 3)) == 1024 - 2 * page_size


def test_a_second_snapshot_takes_a_second_step():
    runner, engine = stateful()
    hit(engine, text(200) + [1] * 200, shared_prefix=200)
    assert runner.steps == 2
    assert [hit(engine, text(200) + [tail] * 200) for tail in (1, 2)] == [368, 192]


def test_a_branch_beside_the_end_shares_its_snapshot():
    runner, engine = stateful()
    hit(engine, text(200) + [1] * 10, shared_prefix=200)
    assert runner.steps == 1
    assert hit(engine, text(200) + [2] * 10, shared_prefix=200) == 192


def test_pages_computed_again_behind_a_snapshot_are_not_evicted_before_the_rest():
    _, engine = stateful(num_pages=24)
    turn = text(100)
    hit(engine, turn)
    hit(engine, text(200, 1))
    hit(engine, turn := turn + [1] * 60)
    hit(engine, text(200, 2))
    assert hit(engine, turn + [2] * 60) == 128
