"""Gives pages to sequences, and finds the pages and snapshots of prefixes that were computed before."""

from array import array
from hashlib import sha256
from typing import NamedTuple

from moeserve.scheduler.plan import Capacity, PageGrant
from moeserve.scheduler.pool import IdPool
from moeserve.scheduler.sequence import Sequence

# Waiting a step or two for another sequence's pages pays only if they cover this many tokens.
WORTH_WAITING_TOKENS = 128


class Hit(NamedTuple):
    pages: list[int]
    snapshot: int | None
    matched: int  # pages found, which can be more than a snapshot lets us use


class CacheManager:
    def __init__(self, capacity: Capacity, reuse_prefixes: bool) -> None:
        self.pages = IdPool(range(1, capacity.num_pages + 1))
        self.snapshots = IdPool(range(capacity.num_snapshots))
        self._page_size = capacity.page_size
        self._reach = capacity.max_drafts
        self._look_ahead = int(capacity.rows_look_ahead)
        self._needs_snapshots = capacity.has_slot_state
        self._reuses = reuse_prefixes and (capacity.num_snapshots > 0 or not capacity.has_slot_state)
        self._promised: set[bytes] = set()  # keys that running prefills are about to publish

    def find(self, sequence: Sequence) -> Hit | None:
        """The longest cached prefix, or None if a running prefill will soon offer a much longer one."""
        if not self._reuses:
            return Hit([], None, 0)
        keys = self._extend_keys(sequence)
        if sequence.scores_prompt:
            return Hit([], None, 0)
        usable = (len(sequence.tokens) - 1) // self._page_size  # the last token must run, for its logits
        pages = []
        for key in keys[:usable]:
            if (page := self.pages.find(key)) is None:
                break
            pages.append(page)
        worthwhile = len(pages) + (WORTH_WAITING_TOKENS - 1) // self._page_size
        if worthwhile < usable and keys[worthwhile] in self._promised:
            return None
        return self._cut_at_snapshot(pages, keys) if self._needs_snapshots else Hit(pages, None, len(pages))

    def admit(self, sequence: Sequence, hit: Hit, spare_pages: int) -> bool:
        """Give pages for every known token, if `spare_pages` then remain."""
        needed = self._pages_for(len(sequence.tokens)) - len(hit.pages)
        if needed + spare_pages + self.pages.count_idle(hit.pages) > self.pages.available:
            return False
        self.pages.hold(hit.pages)
        sequence.pages = hit.pages
        sequence.published = len(hit.pages)
        sequence.planned = len(hit.pages) * self._page_size
        self._add_pages(sequence, needed)
        self._promised.update(sequence.keys[hit.matched :])
        if hit.snapshot is not None:
            # It is restored before anything in this step can overwrite it; this only renews its age.
            self.snapshots.hold([hit.snapshot])
            self.snapshots.release([hit.snapshot])
        if self._needs_snapshots and self._reuses:
            sequence.snapshot_points = self._snapshot_points(sequence, hit)
        return True

    def grow(self, sequence: Sequence, length: int) -> PageGrant | None:
        first = len(sequence.pages)
        needed = self._pages_for(length) - first
        if needed > self.pages.available:
            return None
        self._add_pages(sequence, needed)
        return PageGrant(sequence.slot, first, sequence.pages[first:])

    def reserve_snapshot(self) -> int | None:
        return self.snapshots.allocate() if self.snapshots.available else None

    def publish(self, sequence: Sequence, written: int, snapshot: int | None = None) -> None:
        """Offer the full pages among the first `written` positions, which a committed step wrote."""
        if not self._reuses:
            return
        keys = self._extend_keys(sequence)
        end = min(written // self._page_size, len(keys))
        for index in range(sequence.published, end):
            self.pages.publish(sequence.pages[index], keys[index])
            self._promised.discard(keys[index])
        sequence.published = max(sequence.published, end)
        if snapshot is not None:
            self.snapshots.publish(snapshot, keys[end - 1])

    def distrust(self, sequence: Sequence) -> None:
        """Its pages may hold NaN, so nobody else may find them."""
        self.pages.forget(sequence.keys)
        self.snapshots.forget(sequence.keys)

    def release(self, sequence: Sequence) -> None:
        self._promised.difference_update(sequence.keys[sequence.published :])
        self.pages.release(reversed(sequence.pages))  # a prefix then outlives what follows it
        sequence.pages, sequence.snapshot_points = [], []

    def reset(self) -> None:
        self.pages.forget_all()
        self.snapshots.forget_all()

    def _pages_for(self, length: int) -> int:
        return -(-(length + self._reach) // self._page_size)

    def _add_pages(self, sequence: Sequence, count: int) -> None:
        sequence.pages.extend([self.pages.allocate() for _ in range(count)])
        sequence.room = len(sequence.pages) * self._page_size - self._reach

    def _cut_at_snapshot(self, pages: list[int], keys: list[bytes]) -> Hit:
        for count in range(len(pages), 0, -1):
            if (snapshot := self.snapshots.find(keys[count - 1])) is not None:
                return Hit(pages[:count], snapshot, len(pages))
        return Hit([], None, len(pages))

    def _snapshot_points(self, sequence: Sequence, hit: Hit) -> list[int]:
        """Where this prompt parts from a cached one, and the last page edge before its end."""
        edges = {hit.matched, (len(sequence.tokens) - 1) // self._page_size}
        points = (edge * self._page_size for edge in edges)
        return sorted((point for point in points if point > sequence.planned), reverse=True)

    def _extend_keys(self, sequence: Sequence) -> list[bytes]:
        """A page's key is a hash of its parent's key and of every token that its rows depend on."""
        keys, size = sequence.keys, self._page_size
        span = size + self._look_ahead
        tokens = array("I", sequence.tokens[len(keys) * size :])
        parent = keys[-1] if keys else _root_key(sequence.salt)
        for start in range(0, len(tokens) - span + 1, size):
            parent = sha256(b"page" + parent + tokens[start : start + span].tobytes()).digest()
            keys.append(parent)
        return keys


def _root_key(salt: str | None) -> bytes:
    return sha256(b"none" if salt is None else b"salt" + salt.encode()).digest()
