"""Records what enters and leaves the prefix cache, merged into as few KV events as possible."""

from moeserve.ipc.kv_events import KvEvent, Medium, PagesCleared, PagesComputed, PagesEvicted, PagesSaved
from moeserve.scheduler.sequence import Sequence


class Journal:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._events: list[KvEvent] = []

    def computed(self, sequence: Sequence, index: int) -> None:
        keys, last = sequence.keys, self._last
        parent = _hash(keys[index - 1]) if index else None
        if not (isinstance(last, PagesComputed) and last.hashes[-1] == parent):
            self._events.append(last := PagesComputed([], parent, [], sequence.salt))
        last.hashes.append(_hash(keys[index]))
        last.token_ids += sequence.tokens[index * self._page_size : (index + 1) * self._page_size]

    def stored_on_host(self, keys: list[bytes]) -> None:
        self._events.append(PagesSaved([_hash(key) for key in keys]))

    def evicted(self, medium: Medium, key: bytes) -> None:
        last = self._last
        if not (isinstance(last, PagesEvicted) and last.medium == medium):
            self._events.append(last := PagesEvicted([], medium))
        last.hashes.append(_hash(key))

    def cleared(self) -> None:
        self._events = [PagesCleared()]

    def take(self) -> list[KvEvent]:
        events, self._events = self._events, []
        return events

    @property
    def _last(self) -> KvEvent | None:
        return self._events[-1] if self._events else None


def _hash(key: bytes) -> int:
    return int.from_bytes(key[:8])
