"""Sends a plan's requests on time, within the concurrency limit."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

from msgspec import Struct

from moeserve_loadtest.results.records import Message, Record, Request
from moeserve_loadtest.settings import Load
from moeserve_loadtest.workloads.workload import Conversation, Plan

ABANDONED = "earlier turn failed"


class Outcome(Struct):
    start: float
    duration: float
    records: list[Record]
    interrupted: bool = False


class LoadGenerator:
    """Runs one plan. `records` and `open_requests` may be read meanwhile, to show progress."""

    def __init__(self, send: Callable[[Request], Awaitable[Record]], load: Load, turn_delay: float) -> None:
        self.records: list[Record] = []
        self.open_requests = 0
        self._send, self._load, self._turn_delay = send, load, turn_delay
        # Each free slot is the time at which it became free.
        self._slots: asyncio.Queue[float] = asyncio.Queue()
        self._unused_slots = load.max_concurrency or math.inf

    async def run(self, plan: Plan) -> Outcome:
        """If cancelled, as by Ctrl-C, this drops the open streams and returns what had finished."""
        start, interrupted = time.perf_counter(), False
        deadline = start + (self._load.duration or math.inf) + 1e-6  # the last arrival may be due just then
        try:
            async with asyncio.TaskGroup() as group:
                for conversation in plan.conversations:
                    scheduled = start + conversation.at
                    if scheduled > deadline:
                        break
                    await _sleep_until(scheduled)
                    ready = max(scheduled, await self._take_slot())
                    if ready > deadline:
                        break
                    group.create_task(self._converse(conversation, scheduled, ready))
                    await asyncio.sleep(0)  # lets it start before the next prompt is written
        except asyncio.CancelledError:
            interrupted = True
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        end = max((record.ended for record in self.records), default=time.perf_counter())
        return Outcome(start, end - start, sorted(self.records, key=lambda record: record.sent), interrupted)

    async def _take_slot(self) -> float:
        if self._unused_slots > 0:
            self._unused_slots -= 1
            return 0.0
        return await self._slots.get()

    async def _converse(self, conversation: Conversation, scheduled: float, ready: float) -> None:
        history: list[Message] = []
        turns = iter(conversation.turns)
        for turn in turns:
            if history:
                await _sleep_until(scheduled)
            history = history + turn.messages
            self.open_requests += 1
            record = await self._send(Request(history, turn.max_tokens, turn.keep_text))
            self.open_requests -= 1
            record.scheduled, record.ready = scheduled, ready
            self.records.append(record)
            if record.failure:
                break
            history = [*history, {"role": "assistant", "content": record.text}]
            scheduled = ready = record.ended + self._turn_delay
        end = record.ended
        self.records += [Record(end, end, end, end, failure=ABANDONED, error="Not sent.") for _ in turns]
        if self._load.max_concurrency:
            self._slots.put_nowait(end)


async def _sleep_until(moment: float) -> None:
    while (remaining := moment - time.perf_counter()) > 0:  # the loop's timers may fire a millisecond early
        await asyncio.sleep(max(remaining, 1e-3))
