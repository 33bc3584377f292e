"""Gives pages to sequences, and finds the pages and snapshots of prefixes that were computed before."""

from array import array
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from moeserve.ipc.images import Image
from moeserve.scheduler.branches import shared_pages, snapshot_edges
from moeserve.scheduler.journal import Journal
from moeserve.scheduler.plan import Capacity, PageGrant
from moeserve.scheduler.pool import IdPool
from moeserve.scheduler.sequence import Sequence
from moeserve.scheduler.transfers import Load, Tier

# Waiting a step or two for another sequence's pages pays only if they cover this many tokens.
WORTH_WAITING_TOKENS = 128
# A tail is a sequence's last page, if it is partly written. Tails take at most this share of the pages.
TAIL_SHARE = 1 / 64


class Hit(NamedTuple):
    pages: list[int | None]  # None where `load` brings the page
    snapshot: int | None
    shared: int  # pages that earlier prompts have too, which can be more than a snapshot lets us use
    load: Load | None = None


class CacheManager:
    def __init__(self, capacity: Capacity, reuse_prefixes: bool, journal: Journal | None = None) -> None:
        self.pages = IdPool(range(1, capacity.num_pages + 1))
        self.snapshots = IdPool(range(capacity.num_snapshots))
        self.host_pools: list[IdPool] = []
        self.pages_wanted = 0  # by an admission that waits for the host tier to save them
        self.page_size = capacity.page_size
        self.needs_snapshots = capacity.has_slot_state
        self._reach = capacity.max_drafts
        self._look_ahead = int(capacity.rows_look_ahead)
        self._reuses = reuse_prefixes and (capacity.num_snapshots > 0 or not capacity.has_slot_state)
        self._worth_waiting = -(-WORTH_WAITING_TOKENS // capacity.page_size)  # in pages
        reuses_tails = reuse_prefixes and not capacity.has_slot_state  # no snapshot lies at a tail's end
        self._most_tails = int(capacity.num_pages * TAIL_SHARE) if reuses_tails else 0
        # The keys that running prefills and loads are about to publish.
        self._promised_pages: set[bytes] = set()
        self._promised_snapshots: set[bytes] = set()
        self.journal = journal if self._reuses else None
        if self.journal:
            self.pages.on_evict = partial(self.journal.evicted, "GPU")

    def add_host(self, pages: IdPool, snapshots: IdPool) -> None:
        self.host_pools = [pages, snapshots]
        if self.journal:
            pages.on_evict = partial(self.journal.evicted, "CPU")

    def usable_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of the pages that a hit may cover. The last token must run, for its logits."""
        keys = self._extend_keys(sequence)
        return [] if sequence.scores_prompt else keys[: (len(sequence.tokens) - 1) // self.page_size]

    def find(self, sequence: Sequence) -> Hit | None:
        """The device's longest prefix, or None if a running sequence will soon offer a much longer one."""
        if not self._reuses:
            return Hit([], None, 0)
        keys = self.usable_keys(sequence)
        pages: list[int | None] = []
        for key in keys:
            if (page := self.pages.find(key)) is None:
                break
            pages.append(page)
        shared = len(pages)
        while shared < len(keys) and keys[shared] in self._promised_pages:
            shared += 1
        if not self.needs_snapshots:
            return None if shared - len(pages) >= self._worth_waiting else Hit(pages, None, len(pages))
        length, snapshot = self.last_snapshot(keys[: len(pages)])
        much_longer = keys[length + self._worth_waiting - 1 :]
        return (
            Hit(pages[:length], snapshot, shared)
            if self._promised_snapshots.isdisjoint(much_longer)
            else None
        )

    def last_snapshot(self, keys: list[bytes]) -> tuple[int, int | None]:
        """The longest prefix of `keys` that has a snapshot: its length in pages, and the snapshot."""
        for count in range(len(keys), 0, -1):
            if (snapshot := self.snapshots.find(keys[count - 1])) is not None:
                return count, snapshot
        return 0, None

    def hit_through(
        self,
        tier: Tier,
        keys: list[bytes],
        own: Hit,
        page_at: Callable[[int], int | None],
        snapshot: int | None,
    ) -> Hit:
        """A hit on all of `keys`, which takes from `tier` only what the device lacks."""
        pages = [self.pages.find(key) if self._reuses else None for key in keys]
        sources = [page_at(index) for index, page in enumerate(pages) if page is None]
        found = self.snapshots.find(keys[-1]) if self._reuses else None
        snapshots = [snapshot] if found is None and snapshot is not None else []
        load = Load(
            tier, [page for page in sources if page is not None], snapshots, len(keys) - len(own.pages)
        )
        return Hit(pages, found, max(own.shared, len(keys)), load)

    def admit(self, sequence: Sequence, hit: Hit, spare_pages: int) -> bool:
        """Give pages for every known token, if `spare_pages` then remain."""
        found = [page for page in hit.pages if page is not None]
        needed = self._pages_for(len(sequence.tokens)) - len(found)
        loads_snapshot = bool(hit.load and hit.load.snapshots)
        if needed + spare_pages + self.pages.count_idle(found) > self.pages.available:
            return False
        if loads_snapshot and not self.snapshots.available:
            return False
        if self.host_pools and (wanted := needed + self.pages.count_saved(found)) > self.pages.expendable:
            self.pages_wanted = wanted  # wait for their copy to the host, which is quick beside a prefill
            return False
        self.pages.hold(found)
        sequence.pages = [self.pages.allocate() if page is None else page for page in hit.pages]
        sequence.published = 0 if hit.load else len(hit.pages)
        sequence.planned = len(hit.pages) * self.page_size
        if self._most_tails and not (hit.load or sequence.scores_prompt):
            self._take_tail(sequence)
        self._add_pages(sequence, self._pages_for(len(sequence.tokens)) - len(sequence.pages))
        self._promised_pages.update(sequence.keys[sequence.published :])
        sequence.restores = self.snapshots.allocate() if loads_snapshot else hit.snapshot
        if hit.snapshot is not None:
            self.snapshots.hold([hit.snapshot])
        if self.needs_snapshots and (self._reuses or sequence.lends):
            self._plan_snapshots(sequence, hit)
        return True

    def serve_waiting(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        """Add snapshots where waiting prompts part from this one, so a burst computes its prefix once."""
        size, points = self.page_size, sequence.snapshot_points
        soonest = sequence.planned + self._worth_waiting * size
        page = slice(soonest - size, soonest)
        for other in waiting if self._reuses else ():
            if other.tokens[page] != sequence.tokens[page]:
                continue  # most are told apart without hashing them
            point = shared_pages(sequence.keys, self.usable_keys(other)) * size
            before = max([sequence.planned, *(each for each in points if each <= point)])
            if point - before >= self._worth_waiting * size and point < sequence.prefill_end:
                self._promise_snapshot(sequence, point // size)

    def next_snapshot(self, sequence: Sequence, end: int) -> tuple[int, int | None, int]:
        """Where a chunk that could run to `end` must stop, any snapshot that it saves, and at what position.

        A chunk saves at most one, so it stops at the first if it could reach another.
        """
        points = sequence.snapshot_points
        while points and points[0] <= end:
            point = points.pop(0)
            if self.snapshots.available:
                return point if points and points[0] <= end else end, self.snapshots.allocate(), point
            self._promised_snapshots.discard(sequence.keys[point // self.page_size - 1])
        return end, None, sequence.planned

    def grow(self, sequence: Sequence, length: int) -> PageGrant | None:
        first = len(sequence.pages)
        needed = self._pages_for(length) - first
        if needed > self.pages.available:
            return None
        self._add_pages(sequence, needed)
        return PageGrant(sequence.slot, first, sequence.pages[first:])

    def publish(self, sequence: Sequence, written: int, snapshot: int | None = None) -> None:
        """Offer the full pages among the first `written` positions, which a committed step or load wrote."""
        if not (self._reuses or sequence.lends):
            return
        keys = self._extend_keys(sequence)
        end = min(written // self.page_size, len(keys))
        for index in range(sequence.published, end):
            if self.pages.publish(sequence.pages[index], keys[index]) and self.journal:
                self.journal.computed(sequence, index)
            self._promised_pages.discard(keys[index])
        sequence.published = max(sequence.published, end)
        if snapshot is not None:
            self.snapshots.publish(snapshot, keys[end - 1])
            self._promised_snapshots.discard(keys[end - 1])

    def publish_last(self, sequence: Sequence) -> None:
        """Offer all that a decoding sequence wrote, as it leaves. Its next turn can carry on in its tail."""
        written = len(sequence.tokens) - 1
        self.publish(sequence, written)
        index, rows = divmod(written, self.page_size)
        if rows and self._most_tails and index == sequence.published:
            key = next(self._tail_keys(sequence, index, rows))
            self.pages.publish_privately(sequence.pages[index], key, self._most_tails)

    def distrust(self, sequence: Sequence) -> None:
        """Withdraw a sequence's pages from the prefix cache, since they may hold NaN."""
        for pool in (self.pages, self.snapshots, *self.host_pools):
            pool.forget(sequence.keys)

    def release(self, sequence: Sequence) -> None:
        unpublished = sequence.keys[sequence.published :]
        self._promised_pages.difference_update(unpublished)
        self._promised_snapshots.difference_update(unpublished)
        self.pages.release(reversed(sequence.pages))  # a prefix then outlives what follows it
        if sequence.restores is not None:
            self.snapshots.release([sequence.restores])
        sequence.pages, sequence.snapshot_points, sequence.restores = [], [], None

    def reset(self) -> None:
        for pool in (self.pages, self.snapshots, *self.host_pools):
            pool.forget_all()
        if self.journal:
            self.journal.cleared()

    def _pages_for(self, length: int) -> int:
        return -(-(length + self._reach) // self.page_size)

    def _add_pages(self, sequence: Sequence, count: int) -> None:
        sequence.pages.extend([self.pages.allocate() for _ in range(count)])
        sequence.room = len(sequence.pages) * self.page_size - self._reach

    def _take_tail(self, sequence: Sequence) -> None:
        most = min(len(sequence.tokens) - 1 - sequence.planned, self.page_size - 1)
        for spare, key in enumerate(self._tail_keys(sequence, len(sequence.pages), most)):
            if (page := self.pages.take(key)) is not None:
                sequence.pages.append(page)
                sequence.planned += most - spare
                return

    def _tail_keys(self, sequence: Sequence, index: int, rows: int) -> Iterator[bytes]:
        """The keys that this page would have as a tail of `rows` rows, then of each smaller number."""
        parent = sequence.keys[index - 1] if index else _root_key(sequence.salt)
        start = index * self.page_size
        tokens = array("I", sequence.tokens[start : start + rows + self._look_ahead])
        for span in range(len(tokens), self._look_ahead, -1):
            images = _images_within(sequence.images, start, span) if sequence.images else b""
            yield parent + span.to_bytes(4) + tokens[:span].tobytes() + images

    def _plan_snapshots(self, sequence: Sequence, hit: Hit) -> None:
        keys = self._extend_keys(sequence)
        if hit.load:
            self._promised_snapshots.add(keys[len(hit.pages) - 1])
        whole = (len(sequence.tokens) - 1) // self.page_size
        declared = (sequence.shared_prefix - self._look_ahead) // self.page_size
        for edge in snapshot_edges(len(hit.pages), whole, (hit.shared, declared) if self._reuses else ()):
            self._promise_snapshot(sequence, edge)

    def _promise_snapshot(self, sequence: Sequence, edge: int) -> None:
        insort(sequence.snapshot_points, edge * self.page_size)
        self._promised_snapshots.add(sequence.keys[edge - 1])

    def _extend_keys(self, sequence: Sequence) -> list[bytes]:
        """A page's key is a hash of its parent's key and of every token and image that its rows depend on."""
        keys, size = sequence.keys, self.page_size
        span = size + self._look_ahead
        tokens = array("I", sequence.tokens[len(keys) * size :])
        parent = keys[-1] if keys else _root_key(sequence.salt)
        for start in range(0, len(tokens) - span + 1, size):
            images = _images_within(sequence.images, len(keys) * size, span) if sequence.images else b""
            parent = sha256(b"page" + parent + tokens[start : start + span].tobytes() + images).digest()
            keys.append(parent)
        return keys


def _images_within(images: list[Image], start: int, length: int) -> bytes:
    """The keys of the images that begin in these tokens. The parent's key covers any that began earlier."""
    first, end = (bisect_left(images, edge, key=attrgetter("start")) for edge in (start, start + length))
    return b"".join(image.key + image.start.to_bytes(4) for image in images[first:end])


def _root_key(salt: str | None) -> bytes:
    return sha256(b"none" if salt is None else b"salt" + salt.encode()).digest()
