"""Keeps pages and snapshots in host memory after the device evicts them.

Only what is next in line for eviction is copied out. So the host adds to the device's cache, where
write-through would mostly repeat it, and a cache that is not full copies nothing.
"""

from collections.abc import Callable
from functools import partial

from msgspec import Struct

from moeserve.scheduler.cache import CacheManager, Hit
from moeserve.scheduler.pool import IdPool
from moeserve.scheduler.sequence import Sequence
from moeserve.scheduler.transfers import Finished, Load, Moves, Transfers

# This share of the host holds copies of what the device still has, so that admissions seldom wait.
SAVED_AHEAD_SHARE = 0.25


class HostCapacity(Struct, frozen=True):
    """What was allocated in host memory, and the measured cost of a load."""

    num_pages: int
    num_snapshots: int = 0
    start_seconds: float = 0.0
    page_seconds: float = 0.0
    snapshot_seconds: float = 0.0


class Mirror:
    """One of the device's pools, and its copies on the host."""

    def __init__(self, device: IdPool, size: int) -> None:
        self.device, self.host = device, IdPool(range(size))
        self._ahead = max(int(size * SAVED_AHEAD_SHARE), 1)
        self._storing = 0

    def begin_store(self, wanted: int = 0) -> tuple[Moves, Callable[[bool], list[bytes]]]:
        """What to copy so that `wanted` items become expendable, and what to call when the copy has ended."""
        device, host = self.device, self.host
        moves, keys, touched = Moves(), [], []
        for _ in range(max(wanted, self._ahead) - device.expendable - self._storing):
            if (item := device.oldest_unsaved) is None:
                break
            key = device.key_of(item)
            if (copy := host.find(key)) is not None:
                host.hold([copy])
                device.mark_saved(item)
            elif host.available:
                device.hold([item])
                moves.sources.append(item)
                moves.targets.append(copy := host.allocate())
                keys.append(key)
            else:
                break
            touched.append(copy)
        self._storing += len(keys)
        return moves, partial(self._end_store, moves, keys, touched)

    def _end_store(self, moves: Moves, keys: list[bytes], touched: list[int], whole: bool) -> list[bytes]:
        """Returns the keys that the host has gained."""
        stored = []
        self.device.release(moves.sources)
        for item, copy, key in zip(moves.sources, moves.targets, keys, strict=True):
            # A reset, or a NaN, may have withdrawn the key meanwhile.
            if whole and self.device.find(key) == item and self.host.publish(copy, key):
                stored.append(key)
            self.device.mark_saved(item)
        self.host.release(touched)  # in the device's order, so a prefix outlives what follows it here too
        self._storing -= len(keys)
        return stored


class HostTier:
    def __init__(self, cache: CacheManager, transfers: Transfers, capacity: HostCapacity) -> None:
        self.pages = Mirror(cache.pages, capacity.num_pages)
        self.snapshots = Mirror(cache.snapshots, capacity.num_snapshots)
        self.token_seconds: float | None = None  # the least that computing a prompt's token has cost
        self._cache, self._transfers, self._capacity = cache, transfers, capacity
        cache.add_host(self.pages.host, self.snapshots.host)

    def extend(self, sequence: Sequence, hit: Hit) -> Hit:
        """A longer hit, if the host has one and loading it beats computing it."""
        cache, pages, snapshots = self._cache, self.pages.host, self.snapshots.host
        keys, length = cache.usable_keys(sequence), len(hit.pages)
        for key in keys[length:]:
            if cache.pages.find(key) is None and pages.find(key) is None:
                break
            length += 1
        hit = hit._replace(shared=max(hit.shared, length))
        while cache.needs_snapshots and length > len(hit.pages):
            if (
                cache.snapshots.find(keys[length - 1]) is not None
                or snapshots.find(keys[length - 1]) is not None
            ):
                break
            length -= 1
        if length == len(hit.pages):
            return hit
        longer = cache.hit_through(
            self, keys[:length], hit, lambda index: pages.find(keys[index]), snapshots.find(keys[length - 1])
        )
        return longer if longer.load and self._beats_computing(longer.load) else hit

    def fetch(self, sequence: Sequence, pages: Moves, snapshots: Moves, then: Callable[[bool], None]) -> None:
        read = (self.pages.host, pages.sources), (self.snapshots.host, snapshots.sources)

        def ended(finished: Finished) -> None:
            for pool, items in read:
                if finished.error:
                    pool.forget(sequence.keys)  # or the sequence would retry the same load
                pool.release(reversed(items))
            then(not finished.error)

        for pool, items in read:
            pool.hold(items)
        self._transfers.plan("load", pages, snapshots, ended)

    def plan_stores(self) -> None:
        wanted, self._cache.pages_wanted = self._cache.pages_wanted, 0
        pages, end_pages = self.pages.begin_store(wanted)
        snapshots, end_snapshots = self.snapshots.begin_store()

        def ended(finished: Finished | None) -> None:
            whole = finished is None or not finished.error
            end_snapshots(whole)
            if (stored := end_pages(whole)) and self._cache.journal:
                self._cache.journal.stored_on_host(stored[::-1])

        if pages.sources or snapshots.sources:
            self._transfers.plan("store", pages, snapshots, ended)
        else:
            ended(None)

    def _beats_computing(self, load: Load) -> bool:
        cost = self._capacity
        seconds = len(load.pages) * cost.page_seconds + len(load.snapshots) * cost.snapshot_seconds
        tokens = load.gain * self._cache.page_size
        return self.token_seconds is None or cost.start_seconds + seconds < tokens * self.token_seconds
