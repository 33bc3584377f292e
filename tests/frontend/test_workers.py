import asyncio
import threading

import pytest

from moeserve.frontend.chat.conversation import Chat, Constraint, Message, Tool
from moeserve.frontend.input.workers import Workers
from moeserve.frontend.request import GenerationRequest, Sampling

HI = [Message("user", "Hi")]


def request(**fields):
    return GenerationRequest(request_id="r", sampling=Sampling(), **fields)


@pytest.mark.parametrize(
    "slow",
    [
        request(prompts=["x" * 2**20]),
        request(prompts=["x" * 2**21]),
        request(chat=Chat(HI * 16_000)),
        request(prompts=[[7]], constraint=Constraint("regex", "a")),
        request(chat=Chat(HI, [Tool("f")], "required")),
    ],
    ids=["prompt", "huge prompt", "history", "regex", "required"],
)
async def test_slow_requests_hold_up_neither_the_loop_nor_ordinary_ones(slow):
    workers, release = Workers(), threading.Event()
    stuck = [asyncio.create_task(workers.prepare(slow, lambda: release.wait(60))) for _ in range(64)]
    await asyncio.sleep(0)
    assert await workers.prepare(request(chat=Chat(HI, [Tool("f")])), lambda: "done") == "done"
    assert not any(task.done() for task in stuck)
    release.set()
    assert all(await asyncio.gather(*stuck))
    workers.close()
