"""Decides when the server ends, and why."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from moeserve.ipc.messages import sentence_case

TICK_SECONDS = 0.25
# A failure makes its neighbours fail too, and their news can come first.
SETTLE_SECONDS = 0.25


@dataclass(eq=False)
class Deadline:
    name: str
    seconds: float
    complaint: str  # follows the name
    is_stopped: Callable[[], bool] = lambda: False
    waited: float = 0.0

    def renew(self, seconds: float, complaint: str) -> None:
        self.seconds, self.complaint, self.waited = seconds, complaint, 0.0


class Watch:
    def __init__(self) -> None:
        self.stopping = asyncio.Event()  # we were asked to end
        self.deadlines: list[Deadline] = []
        self._reasons: list[str] = []

    @property
    def has_failed(self) -> bool:
        return bool(self._reasons)

    def fail(self, reason: str, *, is_root_cause: bool = False) -> None:
        self._reasons.insert(0 if is_root_cause else len(self._reasons), reason)

    async def failure(self) -> str:
        """Enforce the deadlines until something fails. Returns the reason."""
        while not self.has_failed:
            # Ticks, not the clock: after a pause of the whole machine nobody has been silent.
            await asyncio.sleep(TICK_SECONDS)
            for deadline in self.deadlines:
                deadline.waited += TICK_SECONDS
            if missed := [deadline for deadline in self.deadlines if deadline.waited > deadline.seconds]:
                self.fail(self._blame(missed[0]))
        await asyncio.sleep(SETTLE_SECONDS)
        return self._reasons[0]

    def _blame(self, missed: Deadline) -> str:
        """Ranks that wait for a frozen one fall silent with it, so name all of them, or the stopped one."""
        alike = [other for other in self.deadlines if other.complaint == missed.complaint]
        silent = [other for other in alike if other.waited > missed.seconds / 2]
        names = [other.name for other in [other for other in silent if other.is_stopped()] or silent]
        return sentence_case(f"{' and '.join(names)} {missed.complaint}.")
