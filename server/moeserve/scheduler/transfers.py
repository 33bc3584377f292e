"""Copies to and from the device's cache. They run beside the steps, and pin their pages until they end."""

from collections.abc import Callable
from itertools import count
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from moeserve.scheduler.pool import IdPool
from moeserve.scheduler.sequence import Sequence

# To host memory, from host memory, and from a prefill worker.
Kind = Literal["store", "load", "pull"]


class Moves(Struct, array_like=True):
    sources: list[int] = []
    targets: list[int] = []


class Transfer(Struct, tag=True):
    """It starts once the device has run the steps launched before it, which may still write its targets."""

    id: int
    kind: Kind
    pages: Moves
    snapshots: Moves
    manifest: bytes = b""  # for a pull: where the prefill worker's caches are


class Finished(Struct, tag=True):
    id: int
    error: str | None = None
    refused: bool = False  # the error is that the two caches do not match


class Tier(Protocol):
    """A source of cached prefixes outside the device: host memory, or a prefill worker."""

    def fetch(self, sequence: Sequence, pages: Moves, snapshots: Moves, then: Callable[[bool], None]) -> None:
        """`then` is called once, with whether the targets are whole."""


class Load(NamedTuple):
    """What a tier has of a hit that the device lacks."""

    tier: Tier
    pages: list[int]
    snapshots: list[int]  # one or none
    gain: int  # pages by which it lengthens the device's own hit


class Transfers:
    def __init__(self, pages: IdPool, snapshots: IdPool) -> None:
        self._pools = pages, snapshots
        self._ids = count()
        self._planned: list[Transfer] = []
        self._open: dict[int, tuple[Transfer, Callable[[Finished], None]]] = {}

    def __len__(self) -> int:
        return len(self._open)

    @property
    def ends_soon(self) -> bool:
        """Whether a host copy is in flight. Unlike a pull from a peer, it is sure to end soon."""
        return any(transfer.kind != "pull" for transfer, _ in self._open.values())

    def plan(
        self,
        kind: Kind,
        pages: Moves,
        snapshots: Moves,
        then: Callable[[Finished], None],
        manifest: bytes = b"",
    ) -> None:
        transfer = Transfer(next(self._ids), kind, pages, snapshots, manifest)
        for pool, items in zip(self._pools, _on_device(transfer), strict=True):
            pool.hold(items)
        self._open[transfer.id] = transfer, then
        self._planned.append(transfer)

    def take_planned(self) -> list[Transfer]:
        planned, self._planned = self._planned, []
        return planned

    def finish(self, finished: Finished) -> None:
        transfer, then = self._open.pop(finished.id)
        for pool, items in zip(self._pools, _on_device(transfer), strict=True):
            pool.release(items)
        then(finished)


def _on_device(transfer: Transfer) -> list[list[int]]:
    both = transfer.pages, transfer.snapshots
    return [moves.sources if transfer.kind == "store" else moves.targets for moves in both]
