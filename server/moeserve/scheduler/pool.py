"""Reference-counted ids of pages or snapshots. Unused ones keep their content until LRU evicts them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class IdPool:
    """An item is free, held by some sequences or transfers, or idle: held by none but findable by its key.

    The oldest idle items may be marked as saved, once the host tier has a copy. They are evicted first.
    A private item is for one taker, who will write to it. It is never saved, nor reported as evicted.
    """

    def __init__(self, items: range) -> None:
        self.size = len(items)
        self.on_evict: Callable[[bytes], None] | None = None
        self._free = list(reversed(items))
        self._saved: OrderedDict[int, None] = OrderedDict()  # in both, the next to be evicted comes first
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        self._holders = [0] * items.stop
        self._key_of: dict[int, bytes] = {}
        self._item_of: dict[bytes, int] = {}
        self._private: OrderedDict[int, bytes] = OrderedDict()  # with their keys, oldest first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._saved) + len(self._unsaved)

    @property
    def expendable(self) -> int:
        """How many items can be allocated with no content lost."""
        return len(self._free) + len(self._saved)

    @property
    def oldest_unsaved(self) -> int | None:
        while (item := next(iter(self._unsaved), None)) is not None and item in self._private:
            self.mark_saved(item)  # it needs no copy
        return item

    def count_idle(self, items: Iterable[int]) -> int:
        return sum(not self._holders[item] for item in items)

    def count_saved(self, items: Iterable[int]) -> int:
        return sum(item in self._saved for item in items)

    def find(self, key: bytes) -> int | None:
        return self._item_of.get(key)

    def key_of(self, item: int) -> bytes:
        return self._key_of[item]

    def allocate(self) -> int:
        if self._free:
            item = self._free.pop()
        else:
            item, _ = (self._saved or self._unsaved).popitem(last=False)
            self._evict(item)
        self._holders[item] = 1
        return item

    def hold(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] += 1
            self._saved.pop(item, None)
            self._unsaved.pop(item, None)

    def release(self, items: Iterable[int]) -> None:
        for item in items:
            self._holders[item] -= 1
            if self._holders[item]:
                continue
            if item in self._key_of:
                self._unsaved[item] = None
            else:
                self._free.append(item)

    def mark_saved(self, item: int) -> None:
        if item in self._unsaved:
            self._saved[item] = self._unsaved.pop(item)

    def publish(self, item: int, key: bytes) -> bool:
        """Make a held item findable, and say whether the key is new.

        It replaces an idle item with the same key, which would be evicted first and leave a gap.
        """
        twin = self._item_of.get(key)
        if twin is not None:
            if self._holders[twin]:
                return False
            del self._key_of[twin]
            self._free_if_idle(twin)
        self._item_of[key], self._key_of[item] = item, key
        return twin is None

    def publish_privately(self, item: int, key: bytes, most: int) -> None:
        """Keep an item for `take`, while it is among the newest `most`. Its one holder then releases it."""
        if key not in self._item_of:
            self.publish(item, key)
            self._private[item] = key
        if len(self._private) > most:
            self.forget([next(iter(self._private.values()))])

    def take(self, key: bytes) -> int | None:
        """Hold the private item with this key, which nobody else can then find."""
        if (item := self._item_of.get(key)) is not None:
            self._evict(item)
            self.hold([item])
        return item

    def forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (item := self._item_of.get(key)) is not None:
                self._evict(item)
                self._free_if_idle(item)

    def forget_all(self) -> None:
        self.forget(list(self._item_of))

    def _evict(self, item: int) -> None:
        key = self._key_of.pop(item)
        del self._item_of[key]
        if item in self._private:
            del self._private[item]
        elif self.on_evict:
            self.on_evict(key)

    def _free_if_idle(self, item: int) -> None:
        if not self._holders[item]:
            self.hold([item])
            self.release([item])
