import random

from moeserve.frontend.dp_router import DpRouter
from moeserve.ipc.protocol import RankLoad

CACHE_TOKENS = [100_000] * 4


def test_a_burst_between_two_reports_is_balanced_by_tokens():
    rng, dispatcher, tokens = random.Random(0), DpRouter(CACHE_TOKENS), [0] * 4
    for index in range(48):
        prompt = [index] * (4000 if index % 4 == 0 else rng.randint(10, 200))  # taking turns would fail
        tokens[dispatcher.assign(prompt, None)] += len(prompt)
    assert max(tokens) - min(tokens) <= 4000


def test_a_prompt_goes_where_its_prefix_went_unless_the_salt_differs():
    dispatcher = DpRouter(CACHE_TOKENS)
    home = dispatcher.assign([1] * 1000, "a")
    assert dispatcher.assign([1] * 1000 + [2] * 50, "a") == home
    assert dispatcher.assign([1] * 1000, "b") != home


def test_a_prefix_that_everyone_shares_does_not_pile_the_load_on_one_rank():
    dispatcher = DpRouter(CACHE_TOKENS)
    ranks = [dispatcher.assign([1] * 2000 + [index] * 100, None) for index in range(100)]
    assert [ranks.count(rank) for rank in range(4)] == [25] * 4


def test_a_prefix_is_forgotten_once_the_cache_must_have_turned_over():
    dispatcher = DpRouter([1024, 1024])
    for first in range(4):
        dispatcher.release(dispatcher.assign([first] * 1025, None), 1025)
    dispatcher.observe(0, RankLoad(running=1))
    dispatcher.observe(1, RankLoad())
    assert dispatcher.assign([0] * 1025, None) == 1


def test_work_from_other_api_processes_counts_and_our_own_counts_once():
    dispatcher = DpRouter(CACHE_TOKENS[:2])
    assert dispatcher.assign([1] * 1000, None) == 0
    dispatcher.observe(0, RankLoad(running=1, tokens=1000))
    dispatcher.observe(1, RankLoad(running=1, tokens=1100))
    assert dispatcher.assign([2], None) == 0


def test_a_prompt_avoids_a_rank_that_is_computing_others_unless_they_share_its_prefix():
    dispatcher = DpRouter(CACHE_TOKENS[:2])
    dispatcher.observe(1, RankLoad(running=1, tokens=5000))
    assert [dispatcher.assign([1] * 2000 + [last], None) for last in (2, 3)] == [0, 0]
    assert dispatcher.assign([4], None) == 1
    dispatcher.observe(0, RankLoad(running=2, tokens=4002))
    assert dispatcher.assign([5], None) == 0
