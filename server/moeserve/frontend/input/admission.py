"""The queue's limits, which hold over all API processes together."""

from typing import Self

from moeserve.config.api import Limits
from moeserve.frontend.errors import BodyTooLarge, BodyTooSlow, InvalidRequest, Overloaded
from moeserve.frontend.telemetry.series import Counter
from moeserve.frontend.telemetry.shared_cells import SharedCells

# Bodies this small are not counted, so that large ones cannot shut ordinary requests out.
FREE_BODY_BYTES = 2**16
_REPLY_STEP_BYTES = 2**16  # output is counted in these, so that most tokens touch no shared cell


class Quota:
    """So many of something, shared by all open requests."""

    def __init__(self, cells: SharedCells, limit: int, unit: str, flag: str, rejections: Counter) -> None:
        self._cells = cells
        self._cell = cells.reserve()
        self._limit = limit
        self._describe_limit = f"{limit:,} {unit} ({flag})"
        self._rejections = rejections

    def take(self, amount: int) -> None:
        if amount > self._limit:
            raise InvalidRequest(
                f"This request needs {amount:,}, but the queue holds {self._describe_limit}."
            )
        # Taking before looking means that two processes cannot both get the last place.
        self._cells.own[self._cell] += amount
        if self._cells.total(self._cell) > self._limit:
            self.give_back(amount)
            self._rejections.add()
            raise Overloaded(f"The queue is full: it holds {self._describe_limit}. Try again shortly.")

    def give_back(self, amount: int) -> None:
        self._cells.own[self._cell] -= amount


class BodyCharge:
    """What a request's body holds of a quota: the bytes that have come, not those that were promised."""

    def __init__(self, quota: Quota) -> None:
        self._quota = quota
        self._taken = 0

    def raise_to(self, size: int) -> None:
        if size > max(FREE_BODY_BYTES, self._taken):
            self._quota.take(size - self._taken)
            self._taken = size

    def close(self) -> None:
        self._quota.give_back(self._taken)
        self._taken = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ReplyMemory:
    """The output that all open requests hold. Past the limit, only those above their share must end."""

    def __init__(self, cells: SharedCells, limit: int) -> None:
        self._cells = cells
        self._bytes, self._holders = cells.reserve(), cells.reserve()
        self._limit = limit

    def resize(self, before: int, after: int) -> bool:
        """Note a change in what one request holds. False if it may not hold that much."""
        before, after = before - before % _REPLY_STEP_BYTES, after - after % _REPLY_STEP_BYTES
        if after == before:
            return True
        cells = self._cells
        cells.own[self._bytes] += after - before
        cells.own[self._holders] += bool(after) - bool(before)
        return cells.total(self._bytes) <= self._limit or after * cells.total(self._holders) <= self._limit


def too_large(limits: Limits) -> BodyTooLarge:
    return BodyTooLarge(
        f"The request is larger than {limits.max_request_bytes:,} bytes (--max-request-bytes)."
    )


def too_slow(limits: Limits) -> BodyTooSlow:
    return BodyTooSlow(
        f"The request took more than {limits.max_upload_seconds:g} s to arrive (--max-upload-seconds)."
    )


class QueueLimits:
    def __init__(self, cells: SharedCells, limits: Limits, rejections: dict[str, Counter]) -> None:
        self.sequences = Quota(
            cells, limits.max_num_queued_reqs, "sequences", "--max-num-queued-reqs", rejections["queued_reqs"]
        )
        self.prompt_tokens = Quota(
            cells,
            limits.max_num_queued_tokens,
            "prompt tokens",
            "--max-num-queued-tokens",
            rejections["queued_tokens"],
        )
        self.request_bytes = Quota(
            cells,
            max(limits.max_total_request_bytes, limits.max_request_bytes),
            "bytes of requests",
            "--max-total-request-bytes",
            rejections["request_bytes"],
        )
        self.image_bytes = Quota(
            cells,
            limits.max_total_image_bytes,
            "bytes of pixels",
            "--max-total-image-bytes",
            rejections["request_bytes"],
        )
        self.reply_memory = ReplyMemory(cells, limits.max_total_reply_bytes)
