"""Watches this process for the signs that it, and not the server, limits a run."""

import asyncio
import time
from array import array

import numpy as np
from msgspec import Struct

TICK_SECONDS = 0.02


class Saturation(Struct, frozen=True):
    cpu: float = 0.0  # the share of one core
    stall: float = 0.0  # the 95th percentile of how late the event loop ran, in seconds


class SaturationGauge:
    def __init__(self) -> None:
        self._reset()
        self._task = asyncio.create_task(self._tick())

    def read(self) -> Saturation:
        """The saturation since the last reading."""
        cpu = (time.process_time() - self._cpu) / (time.perf_counter() - self._since)
        stall = float(np.percentile(self._delays, 95)) if self._delays else 0.0
        self._reset()
        return Saturation(cpu, max(stall, 0.0))

    def close(self) -> None:
        self._task.cancel()

    def _reset(self) -> None:
        self._since, self._cpu, self._delays = time.perf_counter(), time.process_time(), array("d")

    async def _tick(self) -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(TICK_SECONDS)
            if before > self._since:
                self._delays.append(time.perf_counter() - before - TICK_SECONDS)
