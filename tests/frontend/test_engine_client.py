import asyncio
from contextlib import closing

import msgspec
import pytest
import zmq

from moeserve.cli.flags import parse_settings
from moeserve.config import Settings
from moeserve.frontend.engine_client import EngineClient, EngineError
from moeserve.ipc.protocol import EngineFailed, SamplingParams
from moeserve.ipc.wiring import open_outbox
from tests.support.fake_rank import ask, fake_engine, fake_ranks
from tests.support.fake_runner import FakeRunner, expected_reply

LONG = SamplingParams(4000)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def send_raw(address, *messages):
    with zmq.Context() as context, open_outbox(context, address) as outbox:
        for message in messages:
            outbox.send(message)
        await asyncio.sleep(0.3)


async def test_two_api_processes_get_their_own_replies_and_each_step_counts_once():
    settings, reports = parse_settings(["-dp", "2", "--api-server-count", "2"]), []
    runners, sampling = [FakeRunner(), FakeRunner(max_model_len=99)], SamplingParams(20)
    with (
        fake_ranks(runners, settings) as wiring,
        closing(EngineClient(wiring, 0, reports.append)) as first,
        closing(EngineClient(wiring, 1, reports.append)) as second,
    ):
        first_ready = asyncio.create_task(first.ready())
        await until(lambda: first.ranks and second.ranks)
        await asyncio.sleep(0.05)
        assert not first_ready.done()  # the second is still loading its tokenizer
        assert (await second.ready()).max_model_len == (await first_ready).max_model_len == 99
        replies = await asyncio.gather(*(ask((first, second)[n % 2], [n], sampling) for n in range(20)))
        await until(lambda: sum(report.stats.tokens for report in reports if report.stats) == 20 * 20)
    assert [reply.token_ids for reply in replies] == [expected_reply([n], sampling) for n in range(20)]
    assert all(runner.steps for runner in runners)


async def test_an_abort_silences_the_callback_and_frees_the_rank():
    async with fake_engine(step_seconds=0.005) as engine:
        outputs = []
        sequence_id = engine.submit([1], LONG, outputs.append)
        await until(lambda: outputs)
        engine.abort([sequence_id, sequence_id, 12345])
        seen = len(outputs)
        await until(lambda: engine.open_sequences == 0)
        assert len(outputs) == seen and engine.loads[0].running == engine.loads[0].cache_usage == 0


async def test_a_callback_that_raises_ends_only_its_own_sequence():
    async with fake_engine(step_seconds=0.005) as engine:
        engine.submit([1], LONG, lambda output: 1 / 0)
        assert (await ask(engine, [2], SamplingParams(10))).finish_reason == "length"
        await until(lambda: engine.open_sequences == 0)


async def test_a_failure_ends_open_sequences_and_refuses_new_ones():
    with fake_ranks([FakeRunner(step_seconds=0.01)]) as wiring, closing(EngineClient(wiring, 0)) as engine:
        await engine.ready()
        asking = asyncio.create_task(ask(engine, [1], LONG))
        await send_raw(
            wiring.api[0], b"\xc1 not a message", msgspec.msgpack.encode(EngineFailed("It broke."))
        )
        reply = await asking
        assert (reply.finish_reason, reply.error, engine.healthy) == ("error", "It broke.", False)
        with pytest.raises(EngineError, match="It broke"):
            engine.submit([1], LONG, print)


async def test_health_follows_the_steps():
    runner = FakeRunner(step_seconds=3)
    with fake_ranks([runner]) as wiring, closing(EngineClient(wiring, 0, stall_seconds=1.5)) as engine:
        await engine.ready()
        await asyncio.sleep(1.6)
        assert engine.healthy  # idle
        engine.submit([1], SamplingParams(1), lambda output: None)
        await until(lambda: not engine.healthy)
        await until(lambda: engine.healthy)


async def test_while_loading_it_is_healthy_but_takes_nothing():
    with fake_ranks([], Settings()) as wiring, closing(EngineClient(wiring, 0, stall_seconds=0)) as engine:
        assert engine.healthy
        with pytest.raises(EngineError, match="loading"):
            engine.submit([1], LONG, print)
