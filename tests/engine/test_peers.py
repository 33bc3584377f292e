"""Ranks in threads, joined by real sockets. A barrier in `forward` stands for the collectives."""

import asyncio
import random
import threading
from contextlib import asynccontextmanager, closing

import pytest
from llguidance import LLMatcher

from moeserve.cli.flags import parse_settings
from moeserve.frontend.engine_client import EngineClient
from moeserve.ipc.protocol import SamplingParams
from tests.support.fake_rank import ask, fake_ranks
from tests.support.fake_runner import FakeRunner, expected_reply
from tests.support.scripted_api import EOS, write_text_files


class MeetingRunner(FakeRunner):
    def __init__(self, barrier, **options):
        super().__init__(**options)
        self.shapes, self.plans, self.masks = [], [], []
        self._barrier = barrier

    def forward(self, plan, shape):
        self.shapes.append(shape)
        self.plans.append(plan)
        self._barrier.wait(30)
        super().forward(plan, shape)

    def sample(self, masks):
        self.masks.append(masks)
        return super().sample(masks)


@asynccontextmanager
async def coupled(flags, tokenizer_file=None, **options):
    settings = parse_settings(flags.split())
    barrier = threading.Barrier(settings.parallel.world_size)
    runners = [MeetingRunner(barrier, **options) for _ in range(barrier.parties)]
    with fake_ranks(runners, settings, tokenizer_file) as wiring, closing(EngineClient(wiring, 0)) as engine:
        await engine.ready()
        yield engine, runners


async def test_idle_ranks_join_every_step_and_all_sleep_afterwards():
    async with coupled("-dp 4 -ep") as (engine, runners):
        for requests in (1, 2):
            await ask(engine, [1, 2, 3], SamplingParams(10))
            await asyncio.sleep(0.3)
            assert [len(runner.shapes) for runner in runners] == [10 * requests] * 4
        assert sum(any(plan.num_tokens for plan in runner.plans[:10]) for runner in runners) == 1


@pytest.mark.parametrize("flags", ["-dp 3 -ep", "-dp 2 -tp 2 -ep", "-tp 3"])
async def test_coupled_ranks_agree_on_every_step_of_an_uneven_load(flags):
    rng = random.Random(0)

    async def client(engine):
        for _ in range(4):
            await asyncio.sleep(rng.random() / 20)
            prompt, sampling = rng.choices(range(9), k=rng.randint(1, 90)), SamplingParams(rng.randint(1, 30))
            if rng.random() < 0.2:
                engine.abort([engine.submit(prompt, sampling, print)])
            assert (await ask(engine, prompt, sampling)).token_ids == expected_reply(prompt, sampling)

    options = {"max_drafts": 2, "max_step_tokens": 32, "num_pages": 20}
    async with coupled(f"{flags} --draft-token-budget 6", **options) as (engine, runners):
        await asyncio.gather(*(client(engine) for _ in range(12)))
        # On a fast machine those seldom overlap, and only a crowd cuts the drafts.
        await asyncio.gather(*(ask(engine, [1, 2, 3], SamplingParams(60)) for _ in range(12)))
    assert all(runner.shapes == runners[0].shapes for runner in runners)
    assert any(len(shape.work) > 1 for shape in runners[0].shapes) == ("-ep" in flags)
    for shape, *plans in zip(runners[0].shapes, *(runner.plans for runner in runners), strict=True):
        assert shape.max_tokens == max(plan.num_tokens for plan in plans) > 0
        assert shape.decode_only == all(not plan.chunks for plan in plans)
    assert len({shape.num_drafts for shape in runners[0].shapes}) > 1


async def test_a_follower_gets_its_leaders_plans_and_masks(tmp_path):
    sampling = SamplingParams(9, stop_token_ids=(EOS,), grammar=LLMatcher.grammar_from_regex("[0-9]{5}"))
    async with coupled("-tp 2", write_text_files(tmp_path) / "tokenizer.json") as (
        engine,
        (leader, follower),
    ):
        await ask(engine, [1, 2], sampling)
        await asyncio.sleep(0.3)
    assert follower.plans == leader.plans and follower.masks == leader.masks and all(leader.masks[:6])


async def test_ranks_that_share_nothing_do_not_wait_for_each_other():
    runners = [FakeRunner(), FakeRunner()]
    with (
        fake_ranks(runners, parse_settings(["-dp", "2"])) as wiring,
        closing(EngineClient(wiring, 0)) as engine,
    ):
        await engine.ready()
        await ask(engine, [1], SamplingParams(5))
    assert sorted(runner.steps for runner in runners) == [0, 5]
