"""When the loop plans the step that follows a long one. Time is simulated."""

import pytest

from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.offline import Offline

STEP_SECONDS, TWO_TOKENS = 0.1, SamplingParams(2)


class Clock:
    now = 1.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class Timeline(FakeRunner):
    """Notes when each step was launched, and how many prompts it held."""

    def __init__(self, clock):
        super().__init__(step_seconds=STEP_SECONDS)
        self.clock, self.launches, self.ready_share = clock, [], 1

    def forward(self, plan, shape):
        super().forward(plan, shape)
        self.launches.append((self.clock.now, len(plan.chunks)))


@pytest.fixture
def runner(monkeypatch):
    clock = Clock()
    for module in "moeserve.engine.loop", "tests.support.fake_runner":
        monkeypatch.setattr(f"{module}.time", clock)
    return Timeline(clock)


def launches(engine, runner, arrivals):
    """`arrivals` has a prompt's length for some milliseconds. Gives each step's millisecond and prompts."""
    began, due, replies = runner.clock.now, sorted(arrivals.items()), []
    runner.launches.clear()
    while due or engine.busy:
        while due and began + due[0][0] / 1000 <= runner.clock.now:
            prompt = [len(replies) + 1] * due.pop(0)[1]
            replies.append((prompt, engine.submit(prompt, TWO_TOKENS)))
        engine.loop.step()
        runner.clock.sleep(engine.loop.idle_seconds)
    assert all(reply.token_ids == expected_reply(prompt, TWO_TOKENS) for prompt, reply in replies)
    return [(pytest.approx(1000 * (at - began), abs=1.5), prompts) for at, prompts in runner.launches]


@pytest.fixture
def seasoned(runner):
    engine = Offline(runner, prefix_caching=False)
    assert launches(engine, runner, {0: 100}) == [(0, 1), (0, 0)]  # it does not wait until it knows how long
    return engine


def test_prompts_that_arrive_in_the_first_half_of_a_step_share_the_next(seasoned, runner):
    assert launches(seasoned, runner, {0: 100, 10: 100, 40: 100})[:2] == [(0, 1), (50, 2)]


def test_it_stops_waiting_once_the_next_step_is_full(seasoned, runner):
    assert launches(seasoned, runner, {0: 100, 10: 600})[:2] == [(0, 1), (10, 1)]


def test_it_stops_waiting_if_the_step_ends_sooner_than_foretold(seasoned, runner):
    runner._step_seconds = 0.02
    assert launches(seasoned, runner, {0: 100}) == [(0, 1), (20, 0)]
    assert launches(seasoned, runner, {0: 100}) == [(0, 1), (10, 0)]
