"""Numbered pieces of cache that sequences share, and that keep their content until the room is needed."""

from collections import OrderedDict
from collections.abc import Iterable


class IdPool:
    """An item is free, held by some sequences, or idle: held by none but still findable by its key."""

    def __init__(self, items: range) -> None:
        self.size = len(items)
        self._free = list(reversed(items))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self._holders = [0] * items.stop
        self._key_of: dict[int, bytes] = {}
        self._item_of: dict[bytes, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def count_idle(self, items: Iterable[int]) -> int:
        return sum(item in self._idle for item in items)

    def find(self, key: bytes) -> int | None:
        return self._item_of.get(key)

    def allocate(self) -> int:
        if self._free:
            item = self._free.pop()
        else:
            item, _ = self._idle.popitem(last=False)
            del self._item_of[self._key_of.pop(item)]
        self._holders[item] = 1
        return item

    def hold(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] += 1
            self._idle.pop(item, None)

    def release(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] -= 1
            if self._holders[item]:
                continue
            if item in self._key_of:
                self._idle[item] = None
            else:
                self._free.append(item)

    def publish(self, item: int, key: bytes) -> None:
        """Make a held item findable. Of two with the same content, the first keeps the key."""
        if self._item_of.setdefault(key, item) == item:
            self._key_of[item] = key

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            item = self._item_of.pop(key, None)
            if item is None:
                continue
            del self._key_of[item]
            if item in self._idle:
                del self._idle[item]
                self._free.append(item)

    def forget_all(self) -> None:
        self.forget(list(self._item_of))
