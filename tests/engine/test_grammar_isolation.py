"""What a constrained request gets depends on it alone, and what it costs falls on it alone."""

import gc
import hashlib
import random
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import Future

import pytest

from moeserve.engine.structured_output import manager, workers
from moeserve.engine.structured_output.matcher import GrammarMatcher
from moeserve.engine.structured_output.places import Places
from moeserve.ipc.grammar import PARSER_LIMITS, SMALL_PARSER_LIMITS
from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.offline import Offline
from tests.support.scripted_api import EOS, write_text_files

CODE = "start: /[a-z]{9}-[0-9]{9}/"
WIDE = 'start: /[a-c]/ /[a-c]/ ("a" | "b" many)\nmany: ' + " | ".join(f'"c" "{n}" "!"' for n in range(200))


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    return write_text_files(tmp_path_factory.mktemp("text")) / "tokenizer.json"


def constrained(grammar):
    return SamplingParams(24, stop_token_ids=(EOS,), grammar=grammar)


def outcome(reply):
    return reply.finish_reason, None if reply.error else reply.token_ids


def burn_cpu(until):
    while not until():
        hashlib.sha256(bytes(2**18))  # releases the GIL, as llguidance does


@pytest.mark.parametrize("seed", range(3))
def test_an_outcome_does_not_depend_on_other_requests_or_on_slow_masks(tokenizer_file, monkeypatch, seed):
    # Small limits, so that lexers wear out and some replies fail.
    monkeypatch.setitem(PARSER_LIMITS, "max_lexer_states", 300)
    monkeypatch.setitem(PARSER_LIMITS, "max_items_in_row", 100)
    monkeypatch.setitem(SMALL_PARSER_LIMITS, "max_lexer_states", 300)
    monkeypatch.setitem(SMALL_PARSER_LIMITS, "max_items_in_row", 100)
    rng = random.Random(seed)
    grammars = [CODE, WIDE, "start: /[a-z]*[aeiou][a-z]{12}/", None]
    requests = [
        ([number + 1] * rng.randint(1, 40), constrained(grammars[number % 4])) for number in range(32)
    ]
    alone = [
        outcome(Offline(FakeRunner(), tokenizer_file=tokenizer_file).generate([prompt], sampling)[0])
        for prompt, sampling in requests
    ]
    assert {reason for reason, _ in alone} >= {"stop", "invalid"}

    def sometimes_slow(self, drafts, bitmasks=GrammarMatcher.bitmasks):
        end = time.thread_time() + rng.choice([0] * 40 + [0.002, 0.012])
        burn_cpu(lambda: time.thread_time() >= end)
        return bitmasks(self, drafts)

    monkeypatch.setattr(GrammarMatcher, "bitmasks", sometimes_slow)
    monkeypatch.setattr(manager, "SLOW_SECONDS", 0.001)
    monkeypatch.setattr(manager, "_FIRST_BACKOFF", 1)
    # Most now outgrow their small matchers, at the start or part-way, and all queue for their places.
    monkeypatch.setitem(SMALL_PARSER_LIMITS, "max_lexer_states", (5, 12, 30)[seed])
    monkeypatch.setattr(manager, "LARGE_MATCHERS", 2)
    monkeypatch.setattr(workers, "OVERDUE_SECONDS", 0.003)
    runner = FakeRunner(max_drafts=seed, has_slot_state=seed == 1, num_snapshots=4, num_pages=24, num_slots=4)
    runner.ready_share = 0.3
    engine, replies = Offline(runner, tokenizer_file=tokenizer_file), {}
    for number in rng.sample(range(len(requests)), len(requests)):
        replies[number] = engine.submit(*requests[number])
        doomed = engine.submit([7], constrained(CODE))
        for _ in range(rng.randrange(8)):
            engine.loop.step()
        engine.abort(doomed)
    engine.finish()
    assert [outcome(replies[number]) for number in range(len(requests))] == alone


@pytest.mark.parametrize("stuck_at", [0, 5])
def test_others_finish_while_many_sequences_wait_for_a_mask(tokenizer_file, monkeypatch, stuck_at):
    slow = constrained(CODE + "\n")
    engine = Offline(FakeRunner(), tokenizer_file=tokenizer_file)
    expected = engine.generate([[3], [4]], [slow, constrained(CODE)])
    stuck, released = threading.Event(), threading.Event()

    def blocking(self, drafts, bitmasks=GrammarMatcher.bitmasks):
        if self._sampling is slow and len(self._matched) == stuck_at:
            stuck.set()
            end = time.thread_time() + 1.2 * workers.OVERDUE_SECONDS
            burn_cpu(lambda: released.is_set() or time.thread_time() > end)
            assert released.wait(60)
        return bitmasks(self, drafts)

    monkeypatch.setattr(GrammarMatcher, "bitmasks", blocking)
    waiting = [engine.submit([3], slow) for _ in range(8)]
    while not stuck.is_set():
        engine.loop.step()
    free, other = engine.submit([1], SamplingParams(50)), engine.submit([4], constrained(CODE))
    while not (free.finish_reason and other.finish_reason):
        engine.loop.step()
    assert free.token_ids == expected_reply([1], SamplingParams(50))
    assert other.token_ids == expected[1].token_ids
    assert all(len(reply.token_ids) <= stuck_at and not reply.finish_reason for reply in waiting)

    released.set()
    engine.finish()
    assert all(reply.token_ids == expected[0].token_ids for reply in waiting)


@pytest.mark.parametrize("count", [6, 60])
def test_the_matchers_alive_do_not_grow_with_the_requests(tokenizer_file, monkeypatch, count):
    alive, most = weakref.WeakSet(), Counter()

    def noting(self, *arguments, init=GrammarMatcher.__init__):
        init(self, *arguments)
        with lock:
            alive.add(self)
            most.update(Counter(each._small for each in alive) - most)

    lock = threading.Lock()
    monkeypatch.setattr(GrammarMatcher, "__init__", noting)
    monkeypatch.setitem(SMALL_PARSER_LIMITS, "max_lexer_states", 12)
    monkeypatch.setattr(manager, "LARGE_MATCHERS", 2)
    engine = Offline(FakeRunner(num_slots=4), tokenizer_file=tokenizer_file)
    replies = [engine.submit([n + 1], constrained(CODE)) for n in range(count)]
    for reply in replies[::3]:  # wherever it waits by then
        for _ in range(20):
            engine.loop.step()
        engine.abort(reply)
    engine.finish()
    assert {reply.finish_reason for n, reply in enumerate(replies) if n % 3} == {"stop"}
    # A place is free a moment before the thread that held it lets go of its matcher.
    assert most[True] <= 2 * 4 + 2 and 0 < most[False] <= 2 + 2


def test_a_place_goes_to_the_most_important_request_that_still_waits():
    places, job = Places(1), Future()
    for sequence_id, priority in enumerate([0, 5, 1, 1, 0]):
        places.join(sequence_id, priority)
    assert places.admit() == [0]
    places.leave(4, job)
    places.leave(0, job)
    assert places.admit() == [], "the job of the one that left still runs"
    job.set_result(None)
    for sequence_id in (2, 3, 1):
        assert places.admit() == [sequence_id]
        places.leave(sequence_id, job)
    assert places.admit() == []


def test_a_finished_request_leaves_no_matcher_behind(tokenizer_file, monkeypatch):
    alive = weakref.WeakSet()

    def noting(self, tokens, advance=GrammarMatcher.advance):
        alive.add(self)
        advance(self, tokens)

    monkeypatch.setattr(GrammarMatcher, "advance", noting)
    engine = Offline(FakeRunner(), tokenizer_file=tokenizer_file)
    gc.disable()
    try:
        engine.generate([[1], [2]], constrained(CODE))
        for _ in range(3000):  # a worker may still be returning
            if alive:
                time.sleep(0.01)
        assert not alive
    finally:
        gc.enable()
