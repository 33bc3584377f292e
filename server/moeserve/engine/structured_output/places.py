"""Bounds how many matchers a rank holds. llguidance limits each one, but does not say how large it is."""

import heapq
import threading
from concurrent.futures import Future
from itertools import count
from typing import Any


class Places:
    """A counting semaphore with a priority queue, over sequence ids."""

    def __init__(self, size: int) -> None:
        self._free = threading.Semaphore(size)
        self._holders: set[int] = set()
        self._waiting: dict[int, tuple[int, int, int]] = {}
        self._queue: list[tuple[int, int, int]] = []  # a heap, which also holds some that have left
        self._arrivals = count()

    def join(self, sequence_id: int, priority: int) -> None:
        turn = self._waiting[sequence_id] = (priority, next(self._arrivals), sequence_id)
        heapq.heappush(self._queue, turn)

    def admit(self) -> list[int]:
        """Give each free place to the next in the queue."""
        admitted = []
        while self._waiting and self._free.acquire(blocking=False):
            while self._waiting.get((turn := heapq.heappop(self._queue))[-1]) != turn:
                pass
            admitted.append(self._waiting.pop(turn[-1])[-1])
        self._holders.update(admitted)
        return admitted

    def leave(self, sequence_id: int, last_job: Future[Any]) -> None:
        """A job that has begun cannot be stopped, so its place is free only when it is done."""
        if sequence_id in self._holders:
            self._holders.remove(sequence_id)
            last_job.add_done_callback(lambda _: self._free.release())
        elif self._waiting.pop(sequence_id, None) and len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(self._waiting.values())
