import pytest

from moeserve.ipc.protocol import ResetPrefixCache, SamplingParams
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.offline import Offline


class RecordingRunner(FakeRunner):
    def __init__(self, **options):
        super().__init__(**options)
        self.plans = []

    def forward(self, plan, shape):
        self.plans.append(plan)
        super().forward(plan, shape)


def prompt_of(length, first=0):
    return [first, *(index % 251 for index in range(1, length))]


def test_a_request_takes_one_step_for_each_token_and_no_more():
    runner = FakeRunner()
    Offline(runner).generate([prompt_of(20)], SamplingParams(5))
    assert runner.steps == 5


def test_decodes_go_ahead_of_a_long_prompt():
    runner = RecordingRunner(max_step_tokens=32)
    engine = Offline(runner)
    engine.submit(prompt_of(4), SamplingParams(50))
    engine.loop.step()
    engine.generate([prompt_of(310, 1)], SamplingParams(1))
    assert [(len(plan.decode_slots), plan.num_tokens) for plan in runner.plans[1:11]] == [(1, 32)] * 10


def test_a_chunk_limit_lets_a_short_prompt_past_a_long_one():
    runner = RecordingRunner(max_step_tokens=64)
    Offline(runner, long_prefill_token_threshold=48).generate(
        [prompt_of(500), prompt_of(9, 1)], SamplingParams(1)
    )
    assert [(chunk.length, chunk.samples) for chunk in runner.plans[0].chunks] == [(48, False), (9, True)]


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2]), ("priority", [2, 0, 1])])
def test_the_order_of_admission(policy, order):
    runner = RecordingRunner(num_slots=1)
    engine = Offline(runner, scheduling_policy=policy)
    for first, priority in enumerate([5, 5, -1]):
        engine.submit([first], SamplingParams(2), priority=priority)
    engine.finish()
    assert [admission.token_ids[0] for plan in runner.plans for admission in plan.admissions] == order


def test_a_prompt_that_fits_the_context_but_not_the_pool_fails_alone():
    engine = Offline(FakeRunner(num_pages=64))
    refused, served = engine.generate([prompt_of(1500), prompt_of(1000)], SamplingParams(100))
    assert refused.finish_reason == "error" and "1500" in refused.error and "1024" in refused.error
    assert (served.finish_reason, len(served.token_ids)) == ("length", 24)


def test_two_requests_that_outgrow_the_pool_do_not_preempt_each_other_in_turn():
    engine = Offline(FakeRunner(page_size=8, num_pages=75, max_step_tokens=64))
    prompts, sampling = [prompt_of(280, 1), prompt_of(280, 2)], SamplingParams(200)
    replies = engine.generate(prompts, sampling)
    assert [reply.token_ids for reply in replies] == [expected_reply(prompt, sampling) for prompt in prompts]
    assert engine.preemptions == 1


def test_the_least_important_request_is_the_one_preempted():
    runner = RecordingRunner(page_size=8, num_pages=12)
    engine = Offline(runner, scheduling_policy="priority")
    engine.submit(prompt_of(30, 1), SamplingParams(40), priority=9)
    engine.loop.step()
    engine.generate([prompt_of(30, 2)], SamplingParams(40))
    assert [admission.token_ids[0] for plan in runner.plans for admission in plan.admissions] == [1, 2, 1]


@pytest.mark.parametrize("state", [{}, {"has_slot_state": True, "num_snapshots": 4}])
def test_a_prefill_cancelled_with_a_step_in_flight_offers_only_committed_pages(state):
    engine = Offline(FakeRunner(max_step_tokens=64, **state))
    prompt, sampling = prompt_of(193), SamplingParams(4)
    cancelled = engine.submit(prompt, sampling)
    for _ in range(3):
        engine.loop.step()
    engine.abort(cancelled)
    [again] = engine.generate([prompt], sampling)
    assert again.cached_tokens == (0 if state else 128)
    assert again.token_ids == expected_reply(prompt, sampling)


def test_a_hit_needs_the_same_salt():
    engine = Offline(FakeRunner())
    salts = [None, "", "blue", "none", "blue", None, ""]
    hits = [
        engine.generate([prompt_of(40)], SamplingParams(1), cache_salt=salt)[0].cached_tokens
        for salt in salts
    ]
    assert hits == [0, 0, 0, 0, 32, 32, 32]


def test_the_same_page_after_another_parent_is_no_hit():
    engine = Offline(FakeRunner())
    engine.generate([[1] * 16 + [2] * 16 + [0], [3] * 16 + [0]], SamplingParams(1))
    assert engine.generate([[3] * 16 + [2] * 16 + [0]], SamplingParams(1))[0].cached_tokens == 16


def test_the_next_turn_reuses_the_reply_too():
    engine = Offline(FakeRunner())
    [first] = engine.generate([prompt_of(10)], SamplingParams(60))
    turns = [prompt_of(10) + first.token_ids + [token] for token in (1, 2)]
    # Only one can carry on in the partly written page. The reply's last token has never run.
    assert [reply.cached_tokens for reply in engine.generate(turns, SamplingParams(1))] == [69, 64]


def test_only_the_newest_tails_are_kept():
    engine, once = Offline(FakeRunner(num_pages=128)), SamplingParams(1)
    prompts = [prompt_of(20, first) for first in range(3)]
    engine.generate(prompts, once)
    turns = [[*prompt, 1] for prompt in prompts]
    assert [reply.cached_tokens for reply in engine.generate(turns, once)] == [16, 20, 20]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    engine, once = Offline(FakeRunner(num_pages=8)), SamplingParams(1)
    for prompt in (prompt_of(49, 1), prompt_of(49, 2), prompt_of(49, 1), prompt_of(40, 3)):
        engine.generate([prompt], once)
    assert [engine.generate([prompt_of(49, first)], once)[0].cached_tokens for first in (1, 2)] == [48, 32]


def test_a_reset_forgets_every_prefix():
    engine = Offline(FakeRunner())
    engine.generate([prompt_of(40)], SamplingParams(1))
    engine.loop.handle(ResetPrefixCache())
    assert engine.generate([prompt_of(40)], SamplingParams(1))[0].cached_tokens == 0


def test_a_burst_computes_its_shared_prefix_once_and_holds_nobody_else_up():
    runner = RecordingRunner(max_step_tokens=2048)
    prompts = [[*prompt_of(400), index] for index in range(8)]
    replies = Offline(runner).generate([*prompts, [9, 9]], SamplingParams(3))
    assert [reply.cached_tokens for reply in replies[:8]] == [0] + [400] * 7
    assert [chunk.length for chunk in runner.plans[0].chunks] == [401, 2]


def test_a_prompt_scored_twice_is_covered_in_full_both_times():
    engine = Offline(FakeRunner(max_step_tokens=20))
    first, second = (
        engine.generate([prompt_of(49)], SamplingParams(0, prompt_logprobs=2))[0] for _ in range(2)
    )
    assert len(first.prompt_logprobs) == 48 and first.prompt_logprobs == second.prompt_logprobs
    assert (first.token_ids, first.finish_reason) == ([], "length")


def test_non_finite_logits_fail_one_request_and_its_pages_are_not_reused():
    runner = FakeRunner(max_step_tokens=32)
    engine, sampling = Offline(runner), SamplingParams(5)
    runner.poison = 300
    failed, other = engine.generate([[*prompt_of(100), 300], [1, 2]], sampling)
    assert failed.finish_reason == "error" and other.token_ids == expected_reply([1, 2], sampling)
    assert engine.generate([prompt_of(100)], sampling)[0].cached_tokens == 0


@pytest.mark.parametrize(("batch", "drafts"), [(1, 3), (8, 3), (9, 1), (16, 1), (17, 0)])
def test_drafts_shorten_as_the_batch_grows(batch, drafts):
    runner = RecordingRunner(max_drafts=3)
    Offline(runner, draft_token_budget=32).generate([[index] for index in range(batch)], SamplingParams(30))
    assert (len(runner.plans[1].decode_slots), runner.plans[1].num_drafts) == (batch, drafts)


def test_draft_statistics_add_up_to_the_reply():
    engine = Offline(FakeRunner(max_drafts=2))
    engine.generate([[1]], SamplingParams(200))
    drafts = sum(stats.drafts for stats in engine.stats)
    accepted = sum(sum(stats.accepted_by_position) for stats in engine.stats)
    assert sum(stats.draft_tokens for stats in engine.stats) == 2 * drafts
    assert 200 <= 1 + drafts + accepted <= 202  # the last step may run past the limit
