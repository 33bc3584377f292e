"""When a stream that has nothing to say must still send an event."""

import time

QUIET_SECONDS = 10.0


class Heartbeat:
    """A tool call is held until it is whole, which can take minutes. Agents' idle timers ignore comments."""

    def __init__(self) -> None:
        self._quiet_since: float | None = None

    def due(self, sending: bool) -> bool:
        """Call it for every update, with whether that update sends anything."""
        if sending:
            self._quiet_since = None
            return False
        now = time.monotonic()
        if self._quiet_since is None:
            self._quiet_since = now
        if now - self._quiet_since < QUIET_SECONDS:
            return False
        self._quiet_since = now
        return True
