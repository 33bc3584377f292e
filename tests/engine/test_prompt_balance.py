"""Four ranks' real loops in lockstep. A step lasts as long as its busiest rank's prompt tokens."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

from moeserve.engine.peers import Peers
from moeserve.engine.prompt_balance import LEAST_PROMPT_BUDGET
from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.offline import Offline

RANKS, DELAY, STEP_TOKENS = 4, 8, 2048


class Request(NamedTuple):
    step: int
    rank: int
    prompt_tokens: int
    reply_tokens: int = 1


class Lockstep(Peers):
    expects_round = True

    def __init__(self, rank, barrier, offers, delay):
        super().__init__(None, [], [], delay)
        self._rank, self._barrier, self._offers = rank, barrier, offers
        self.longest_prompts = []

    def _exchange(self, own):
        self._offers[self._rank] = own
        self._barrier.wait(30)
        offers = list(self._offers)
        self._barrier.wait(30)
        self.longest_prompts.append(max(offer.work.chunk_tokens if offer.work else 0 for offer in offers))
        return offers[: self._rank] + offers[self._rank + 1 :]


def serve(requests, delay, **capacity):
    """Gives the steps up to each request's first token, and the busiest rank's prompt tokens in all steps."""
    barrier, offers, waits, busy = threading.Barrier(RANKS), [None] * RANKS, {}, [True] * RANKS
    last_arrival = max(request.step for request in requests)

    def rank_loop(rank):
        runner = FakeRunner(checks=False, max_model_len=20_000, **{"max_step_tokens": STEP_TOKENS} | capacity)
        peers, replies = Lockstep(rank, barrier, offers, delay), {}
        engine = Offline(runner, peers=peers, prefix_caching=False)
        for step in count():
            for request in requests:
                if request[:2] == (step, rank):
                    prompt, sampling = [step] * request.prompt_tokens, SamplingParams(request.reply_tokens)
                    replies[request] = engine.submit(prompt, sampling), expected_reply(prompt, sampling)
            engine.loop.step()
            engine.loop.commit()
            for request, (reply, _) in replies.items():
                if reply.token_ids:
                    waits.setdefault(request, 1 + step - request.step)
            busy[rank] = step < last_arrival or not all(reply.finish_reason for reply, _ in replies.values())
            barrier.wait(30)
            if not any(busy):
                break
        assert all(reply.token_ids == expected for reply, expected in replies.values())
        return sum(peers.longest_prompts)

    with ThreadPoolExecutor(RANKS) as pool:
        (stalled,) = set(pool.map(rank_loop, range(RANKS)))
    return [waits[request] for request in requests], stalled


def replies_on_every_rank(tokens=60):
    return [Request(0, rank, 5, tokens) for rank in range(RANKS)]


def test_frequent_prompts_share_their_steps_and_no_reply_changes():
    rng = random.Random(0)
    requests = [Request(2 * index, index % RANKS, rng.randint(300, 2000), 30) for index in range(40)]
    (apart_waits, apart), (waits, together) = serve(requests, 0), serve(requests, DELAY)
    assert apart == sum(request.prompt_tokens for request in requests)
    assert together < 0.55 * apart
    assert set(apart_waits) == {1} and max(waits) <= DELAY + 1


def test_a_long_prompt_that_no_other_joins_is_slowed_once():
    waits, _ = serve([*replies_on_every_rank(), Request(3, 0, 15_000)], DELAY)
    assert waits[-1] == DELAY + -(-(15_000 - DELAY * LEAST_PROMPT_BUDGET) // (STEP_TOKENS - 1))


def test_a_short_prompt_never_waits():
    assert serve([*replies_on_every_rank(), Request(3, 0, LEAST_PROMPT_BUDGET)], DELAY)[0][-1] == 1


def test_a_prompt_is_not_slowed_if_it_is_alone_or_prompts_are_rare():
    rare = [*replies_on_every_rank(), Request(2 * DELAY + 1, 0, 6000)]
    one_client = [Request(3 * index, index % RANKS, 6000, 2) for index in range(8)]
    just_after_idling = [*replies_on_every_rank(1), Request(2, 0, 6000)]
    for requests in rare, one_client, just_after_idling:
        assert set(serve(requests, DELAY, max_step_tokens=8192)[0]) == {1}


def test_with_few_replies_running_a_later_prompt_still_joins_a_long_one():
    requests = [*replies_on_every_rank(1), Request(1, 0, 6000), Request(2, 1, 4000)]
    waits, stalled = serve(requests, DELAY, max_step_tokens=8192)
    assert waits[-2:] == [3, 2] and stalled < 6100


def test_prompts_that_wait_for_pages_do_not_pass_for_ready_ones():
    """Three ranks' caches are full, so the fourth's prompt would run alone."""
    full = [Request(step, rank, 2000, 30) for rank in range(3) for step in (0, 1)]
    waits, _ = serve(
        [*full, Request(0, 3, 5, 30), Request(3, 3, 4 * LEAST_PROMPT_BUDGET)], DELAY, num_pages=200
    )
    assert waits[-1] == 4
