import re

import pytest
from llguidance import LLMatcher

from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.offline import Offline
from tests.support.scripted_api import EOS, TOKENIZER, write_text_files

PATTERN = r"[a-z]{9}-[0-9]{9}-[a-m]{9}"


class TracingRunner(FakeRunner):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, plan, shape):
        super().forward(plan, shape)
        self.calls.append(f"forward {self.steps}")

    def sample(self, masks):
        pending, step = super().sample(masks), self.steps
        result = pending.result
        pending.result = lambda: self.calls.append(f"result {step}") or result()
        return pending


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    return write_text_files(tmp_path_factory.mktemp("text")) / "tokenizer.json"


def guided(grammar):
    return SamplingParams(60, stop_token_ids=(EOS,), grammar=grammar)


@pytest.mark.parametrize(
    ("ready_share", "calls"),
    [
        (0, ["forward 1", "forward 2", "result 1", "forward 3", "result 2", "result 3"]),
        (1, ["forward 1", "result 1", "forward 2", "result 2", "forward 3", "result 3"]),
    ],
)
def test_a_step_is_launched_before_the_last_is_read_unless_that_is_already_done(ready_share, calls):
    runner = TracingRunner()
    runner.ready_share = ready_share
    Offline(runner).generate([[1, 2]], SamplingParams(3))
    assert runner.calls == calls


def test_an_idle_loop_sleeps_and_starts_a_new_request_in_its_next_step():
    runner = FakeRunner()
    engine = Offline(runner)
    engine.loop.step()
    assert engine.loop.idle_seconds > 0 and runner.steps == 0
    engine.submit([1], SamplingParams(1))
    assert engine.loop.idle_seconds == 0
    engine.loop.step()
    assert runner.steps == 1


@pytest.mark.parametrize("max_drafts", [0, 3])
def test_a_grammar_holds_through_drafts_and_preemption_and_leaves_others_alone(tokenizer_file, max_drafts):
    free, bound = SamplingParams(60), guided(LLMatcher.grammar_from_regex(PATTERN))
    engine = Offline(FakeRunner(max_drafts=max_drafts, max_step_tokens=24), tokenizer_file=tokenizer_file)
    [alone] = Offline(FakeRunner(), tokenizer_file=tokenizer_file).generate([[5] * 30], bound)
    replies = [engine.submit([5] * 30, bound)]
    while not replies[0].token_ids:
        engine.loop.step()
    replies += engine.generate([[1], [2] * 9, [3]], [free, bound, free], preempt_at=(4, 9))
    assert engine.preemptions and replies[0].token_ids == alone.token_ids
    for reply in replies[::2]:
        assert reply.finish_reason == "stop" and re.fullmatch(PATTERN, TOKENIZER.decode(reply.token_ids))
    assert [reply.token_ids for reply in replies[1::2]] == [expected_reply([n], free) for n in (1, 3)]


def test_an_unknown_message_does_not_reset_the_prefix_cache():
    engine, prompt = Offline(FakeRunner()), [1] * 40
    engine.generate([prompt], SamplingParams(1))
    with pytest.raises(AssertionError):
        engine.loop.handle(object())
    assert engine.generate([prompt], SamplingParams(1))[0].cached_tokens


def test_a_grammar_that_does_not_compile_fails_its_request_alone(tokenizer_file):
    engine = Offline(FakeRunner(), tokenizer_file=tokenizer_file)
    bad, good = engine.generate([[1], [2]], [guided("start: ((("), SamplingParams(3)])
    assert (bad.finish_reason, bad.token_ids) == ("invalid", []) and "grammar" in bad.error
    assert good.finish_reason == "length"


def test_an_abort_is_confirmed_once_wherever_the_request_is(tokenizer_file):
    engine = Offline(FakeRunner(num_slots=2, max_step_tokens=16), tokenizer_file=tokenizer_file)
    replies = [engine.submit(prompt, SamplingParams(99)) for prompt in ([1], [2] * 99, [3])]
    for _ in range(3):
        engine.loop.step()
    replies.append(engine.submit([4], guided(LLMatcher.grammar_from_regex(PATTERN))))
    for reply in replies * 2:  # decoding, between chunks, waiting, compiling
        engine.abort(reply)
    engine.finish()
    assert [reply.finish_reason for reply in replies] == ["abort"] * 4
    assert len(engine.stats) == 3
