"""The threads that compile grammars and compute bitmasks. llguidance releases the GIL for both."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from weakref import WeakValueDictionary

from moeserve.engine.structured_output.matcher import Bitmask

# A step stops waiting for a job that has used this much CPU time. Wall time would blame it for a busy host.
OVERDUE_SECONDS = 0.05

_POLL_SECONDS = 0.005
_THREADS = 4  # for one step, and for one grammar in the background
_MAX_STEP_THREADS = 256  # an overdue job keeps its thread


class MaskJob:
    def __init__(self, compute: Callable[[], list[Bitmask | None]], grammar: str | None) -> None:
        self.future: Future[list[Bitmask | None]] = Future()
        self.grammar = grammar
        self.cpu_seconds = 0.0  # once it is done
        self._compute: Callable[[], list[Bitmask | None]] | None = compute
        self._started: tuple[int, float] | None = None  # its thread's CPU clock, and what that read

    @property
    def overdue(self) -> bool:
        if self._started is None or self.future.done():
            return False
        clock, start = self._started
        return time.clock_gettime(clock) - start > OVERDUE_SECONDS

    def run(self) -> None:
        compute, self._compute = self._compute, None  # else a cycle would keep the matcher's memory
        if compute is None or not self.future.set_running_or_notify_cancel():
            return
        start = time.thread_time()
        self._started = time.pthread_getcpuclockid(threading.get_ident()), start
        try:
            masks = compute()
        except BaseException as error:  # a Rust panic is no Exception
            self.future.set_exception(error.with_traceback(None))
        else:
            self.cpu_seconds = time.thread_time() - start
            self.future.set_result(masks)


class MaskWorkers:
    def __init__(self) -> None:
        self._step_pool = ThreadPoolExecutor(_MAX_STEP_THREADS, "bitmask")
        self._pools: WeakValueDictionary[str | None, ThreadPoolExecutor] = WeakValueDictionary()

    def background_pool(self, grammar: str | None) -> ThreadPoolExecutor:
        """Each grammar has its own, so that none queues behind a slow one. It ends with its last holder."""
        return self._pools.setdefault(grammar, ThreadPoolExecutor(_THREADS, "grammar"))

    def run_for_step(self, jobs: list[MaskJob]) -> None:
        """Wait for all but the overdue jobs. Those of the same grammars that have not begun are cancelled."""
        queue = deque(jobs)
        workers = [self._step_pool.submit(_drain, queue) for _ in jobs[:_THREADS]]
        while wait(workers, _POLL_SECONDS).not_done:
            overdue = {job for job in jobs if job.overdue}
            slow_grammars = {job.grammar for job in overdue}
            for job in jobs:
                if job.grammar in slow_grammars:
                    job.future.cancel()
            if all(job in overdue or job.future.done() for job in jobs):
                return
            if queue and len(workers) < _THREADS + len(overdue):
                workers.append(self._step_pool.submit(_drain, queue))


def _drain(queue: deque[MaskJob]) -> None:
    with suppress(IndexError):
        while True:
            queue.popleft().run()
