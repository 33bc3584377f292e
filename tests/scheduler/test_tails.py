"""A prompt that continues a reply takes over that reply's partly written last page."""

import random

import pytest

from moeserve.config.scheduler import SchedulerSettings
from moeserve.ipc.images import Image
from moeserve.ipc.protocol import ResetPrefixCache, SamplingParams, Submit
from moeserve.scheduler.cache import CacheManager
from moeserve.scheduler.host_tier import HostCapacity
from moeserve.scheduler.journal import Journal
from moeserve.scheduler.plan import Capacity, StepResult
from moeserve.scheduler.scheduler import Scheduler
from tests.scheduler.test_random_traffic import KINDS, POISON, check
from tests.scheduler.test_transfers import assert_events_describe_the_cache
from tests.support.fake_runner import LETTERS, FakeRunner, expected_reply
from tests.support.fake_transfers import FakeCopier, Network
from tests.support.offline import Offline

ONCE, FEW = SamplingParams(1), SamplingParams(5)


def after_one_turn(prompt_len=20, **capacity):
    """An engine, and a next turn whose first `prompt_len` + 4 tokens it has computed."""
    engine, prompt = Offline(FakeRunner(**capacity)), list(range(prompt_len))
    [reply] = engine.generate([prompt], FEW)
    return engine, [*prompt, *reply.token_ids, 1]


def cached(engine, prompt, sampling=ONCE, **options):
    return engine.generate([prompt], sampling, **options)[0].cached_tokens


@pytest.mark.parametrize("prompt_len", [3, 20])
def test_another_salt_neither_finds_a_tail_nor_uses_it_up(prompt_len):
    engine, turn = after_one_turn(prompt_len)
    assert [cached(engine, turn, cache_salt=salt) for salt in ("", "none", None)] == [0, 0, prompt_len + 4]


def test_a_scored_prompt_takes_no_tail():
    engine, turn = after_one_turn(3)
    [reply] = engine.generate([turn], SamplingParams(1, prompt_logprobs=0))
    assert (reply.cached_tokens, len(reply.prompt_logprobs)) == (0, len(turn) - 1)


def test_a_prompt_that_ends_with_a_tail_must_still_run_its_last_token():
    engine, turn = after_one_turn()
    assert [cached(engine, turn[:length]) for length in (24, 25)] == [16, 24]


def test_a_reset_forgets_tails():
    engine, turn = after_one_turn(3)
    engine.loop.handle(ResetPrefixCache())
    assert cached(engine, turn) == 0


@pytest.mark.parametrize(("kind", "hit"), [("plain", 24), ("draft head", 16), ("slot state", 16)])
def test_only_a_draft_head_needs_the_replys_last_token_too(kind, hit):
    engine, turn = after_one_turn(**KINDS[kind])
    assert cached(engine, [*turn[:24], 2, 1]) == hit


def test_a_sequence_that_fails_leaves_no_tail():
    runner = FakeRunner()
    engine, runner.poison = Offline(runner), expected_reply([1, 2], FEW)[3]
    [failed] = engine.generate([[1, 2]], FEW)
    assert failed.finish_reason == "error" and failed.token_ids
    runner.poison = None
    assert cached(engine, [1, 2, *failed.token_ids, 3]) == 0


def test_a_tail_tells_images_apart():
    scheduler = Scheduler(Capacity(16, 256, 1, 100, 100), SchedulerSettings())

    def hit(length, key):
        scheduler.add(Submit(0, 0, [1] * length, ONCE, images=[Image(key, 3, 1, 2, 3)]))
        step = scheduler.plan()
        scheduler.commit(step, StepResult([[1]]))
        return step.plan.admissions[0].num_cached

    assert [hit(8, b"cat"), hit(10, b"dog"), hit(10, b"cat")] == [0, 0, 8]


def hold_conversations(seed, kind):
    """Each turn follows at once on a finish or an abort, so the last one's step is often still in flight."""
    rng = random.Random(seed)
    size = rng.choice([2, 4, 16])
    pages = rng.choice([100, 400]) // size
    runner = FakeRunner(page_size=size, num_pages=pages, max_step_tokens=rng.choice([9, 64]), **KINDS[kind])
    runner.ready_share, runner.poison = rng.choice([0, 0.5]), POISON
    host = rng.choice([None, HostCapacity(200 // size)])
    copier = FakeCopier(runner, host, Network(), rng, rng.choice([0, 3]), 0)
    engine, requests, aborted = Offline(runner, copier=copier, journal=Journal(size)), [], set()

    def ask(history):
        prompt = (history if len(history) < 60 and POISON not in history else [1]) + rng.choices(
            [1, 2, POISON], [20, 20, 1], k=rng.randint(0, 5)
        )
        sampling = SamplingParams(rng.choice([0, 1, 6, 20]), stop_token_ids=tuple(rng.sample(LETTERS, 2)))
        requests.append((prompt, sampling, engine.submit(prompt, sampling)))
        return requests[-1]

    turns = [ask([1 + index % 2]) for index in range(4)]
    for _ in range(150):
        engine.loop.step()
        for index, (prompt, _, reply) in enumerate(turns):
            if rng.random() < 0.05:
                aborted.add(reply.id)
                engine.abort(reply)
            if reply.finish_reason or reply.id in aborted:
                turns[index] = ask(prompt + reply.token_ids)
    engine.finish()
    for prompt, sampling, reply in requests:
        check(prompt, sampling, reply, reply.id in aborted, engine.scheduler.max_model_len)
    assert_events_describe_the_cache(engine)
    return sum(bool((reply.cached_tokens or 0) % size) for *_, reply in requests), engine.preemptions


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 500), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["plain", "drafts", "draft head"])
def test_conversations_read_only_the_right_rows_and_nothing_leaks(kind, seeds, monkeypatch):
    monkeypatch.setattr("moeserve.scheduler.cache.TAIL_SHARE", 0.25)
    tails, preemptions = map(sum, zip(*[hold_conversations(seed, kind) for seed in seeds], strict=True))
    assert tails > 10 * len(seeds) and preemptions


def test_a_tail_that_claims_a_row_too_many_is_noticed(monkeypatch):
    publish_last = CacheManager.publish_last

    def publish_wrongly(self, sequence):
        self.publish(sequence, len(sequence.tokens) - 1)
        sequence.tokens.append(1)
        if len(sequence.tokens) % self.page_size != 1:  # only tails are wrong, and no whole page
            publish_last(self, sequence)
        sequence.tokens.pop()

    monkeypatch.setattr("moeserve.scheduler.cache.TAIL_SHARE", 0.25)
    monkeypatch.setattr(CacheManager, "publish_last", publish_wrongly)
    with pytest.raises(AssertionError, match="stale or unwritten"):
        for seed in range(20):
            hold_conversations(seed, "plain")
