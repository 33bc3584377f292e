"""Random arrivals, aborts and resets in a tiny pool. The fake runner checks every row that a step reads."""

import random

import pytest

from moeserve.ipc.protocol import ResetPrefixCache, SamplingParams
from moeserve.scheduler.cache import CacheManager
from moeserve.scheduler.scheduler import Scheduler
from tests.support.fake_runner import LETTERS, FakeRunner, digests, expected_reply, logprobs_at
from tests.support.offline import Offline

POISON = 7
KINDS = {
    "plain": {},
    "drafts": {"max_drafts": 3},
    "draft head": {"max_drafts": 2, "rows_look_ahead": True},
    "slot state": {"has_slot_state": True, "num_snapshots": 3},
    "slot state without snapshots": {"has_slot_state": True},
    "everything": {"max_drafts": 2, "rows_look_ahead": True, "has_slot_state": True, "num_snapshots": 6},
}


def random_engine(rng, kind):
    page_size = rng.choice([1, 2, 4, 16])
    runner = FakeRunner(
        page_size=page_size,
        num_pages=rng.choice([80, 120, 600]) // page_size,
        num_slots=rng.randint(1, 8),
        max_model_len=rng.choice([60, 4096]),
        max_step_tokens=rng.choice([3, 9, 32, 200]),
        **KINDS[kind],
    )
    runner.ready_share, runner.poison = rng.choice([0, 0, 0.5]), POISON
    return Offline(
        runner,
        scheduling_policy=rng.choice(["fcfs", "priority"]),
        long_prefill_token_threshold=rng.choice([0, 0, 5]),
        draft_token_budget=rng.choice([None, 8]),
    )


def random_request(rng, earlier):
    """Most prompts continue, or branch from, an earlier prompt and its reply."""
    prompt = rng.choices([1, 2, 3], k=rng.randint(1, 20))
    if earlier and rng.random() < 0.8:
        old_prompt, _, old_reply = rng.choice(earlier)
        stem = [token for token in old_prompt + old_reply.token_ids if token != POISON]
        prompt = (stem[: rng.randint(len(stem) // 2, len(stem))] + prompt[: rng.randint(0, 6)] or prompt)[:70]
    if rng.random() < 0.03:
        prompt[-1] = POISON
    return prompt, SamplingParams(
        max_tokens=rng.choice([0, 1, 2, 7, 40]),
        stop_token_ids=tuple(rng.sample(LETTERS, rng.choice([0, 0, 2]))),
        logprobs=rng.choice([None, 1]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )


def check(prompt, sampling, reply, was_aborted, limit):
    if len(prompt) + min(sampling.max_tokens, 1) > limit or POISON in prompt:
        assert reply.token_ids == []
        assert reply.finish_reason == "error" or (was_aborted and reply.finish_reason == "abort")
        return
    expected = expected_reply(prompt, sampling, limit)
    if reply.finish_reason == "abort":
        assert was_aborted and reply.token_ids == expected[: len(reply.token_ids)]
        return
    assert reply.token_ids == expected
    assert reply.finish_reason == ("stop" if set(expected) & set(sampling.stop_token_ids) else "length")
    tokens = prompt + expected
    scores = list(zip(digests(tokens), tokens[1:], strict=False))
    if sampling.logprobs is not None:
        assert reply.logprobs == [logprobs_at(*score, 1) for score in scores[len(prompt) - 1 :]]
    if sampling.prompt_logprobs is not None:
        assert reply.prompt_logprobs == [logprobs_at(*score, 0) for score in scores[: len(prompt) - 1]]


def run_traffic(seed, kind):
    rng = random.Random(seed)
    engine, requests, aborted = random_engine(rng, kind), [], set()
    for _ in range(120):
        while rng.random() < 0.25:
            prompt, sampling = random_request(rng, requests)
            options = {"priority": rng.randint(0, 2), "cache_salt": rng.choice([None, None, None, "blue"])}
            options["shared_prefix"] = rng.choice([0, rng.randrange(len(prompt))])
            requests.append((prompt, sampling, engine.submit(prompt, sampling, **options)))
        if requests and rng.random() < 0.1:
            reply = rng.choice(requests[-8:])[2]
            aborted.add(reply.id)
            engine.abort(reply)
        if rng.random() < 0.01:
            engine.loop.handle(ResetPrefixCache())
        engine.loop.step()
    engine.finish()
    for prompt, sampling, reply in requests:
        check(prompt, sampling, reply, reply.id in aborted, engine.scheduler.max_model_len)
    load = engine.scheduler.load()
    assert (load.running, load.waiting, load.tokens, load.cache_usage) == (0, 0, 0, 0)
    return engine.stats


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_request_ends_with_the_right_reply_and_nothing_leaks(kind, seeds, monkeypatch):
    monkeypatch.setattr("moeserve.scheduler.cache.WORTH_WAITING_TOKENS", 8)
    monkeypatch.setattr("moeserve.scheduler.cache.TAIL_SHARE", 0.25)
    steps = [stats for seed in seeds for stats in run_traffic(seed, kind)]
    assert any(stats.preemptions for stats in steps)
    assert any(stats.prefix_hits for stats in steps) == (kind != "slot state without snapshots")
    assert any(any(stats.accepted_by_position) for stats in steps) == ("max_drafts" in KINDS[kind])


def publish_early(monkeypatch):
    publish = CacheManager.publish

    def publish_wrongly(self, sequence, written, *rest):
        publish(self, sequence, max(written, sequence.prefill_end), *rest)

    monkeypatch.setattr(CacheManager, "publish", publish_wrongly)


def ignore_look_ahead(monkeypatch):
    create = CacheManager.__init__

    def create_wrongly(self, *arguments):
        create(self, *arguments)
        self._look_ahead = 0

    monkeypatch.setattr(CacheManager, "__init__", create_wrongly)


def keep_stale_snapshots(monkeypatch):
    next_snapshot = CacheManager.next_snapshot

    def overwrite_the_first(self, sequence, end):
        end, snapshot, point = next_snapshot(self, sequence, end)
        if snapshot:
            self.snapshots.release([snapshot])
            self.snapshots.hold([snapshot := 0])
        return end, snapshot, point

    monkeypatch.setattr(CacheManager, "next_snapshot", overwrite_the_first)


def forget_drafts(monkeypatch):
    monkeypatch.setattr(CacheManager, "_pages_for", lambda self, length: -(-length // self.page_size))


def skip_scores(monkeypatch):
    commit = Scheduler._commit_chunk

    def commit_wrongly(self, sequence, *rest):
        sequence.prompt_logprobs = []
        commit(self, sequence, *rest)

    monkeypatch.setattr(Scheduler, "_commit_chunk", commit_wrongly)


@pytest.mark.parametrize(
    ("plant", "kind"),
    [
        (publish_early, "plain"),
        (ignore_look_ahead, "draft head"),
        (keep_stale_snapshots, "slot state"),
        (forget_drafts, "drafts"),
        (skip_scores, "plain"),
    ],
)
def test_a_planted_fault_is_noticed(plant, kind, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        for seed in range(40):
            run_traffic(seed, kind)
