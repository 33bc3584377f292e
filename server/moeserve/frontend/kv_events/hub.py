"""Takes the ranks' events in, and hands them to the ZeroMQ publishers and the gRPC subscribers."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress

from moeserve.config.kv import EventSettings
from moeserve.frontend.kv_events.index import BlockIndex, Event
from moeserve.frontend.kv_events.publisher import Publisher
from moeserve.ipc.kv_events import KvEvent

# A subscriber that is this many batches behind starts over.
MOST_UNREAD = 1024


class KvEventHub:
    """Every API process has one, and only one of them `publishes`."""

    def __init__(self, settings: EventSettings, ranks: range, publishes: bool) -> None:
        self._index = BlockIndex()
        self._queues: set[asyncio.Queue[list[Event]]] = set()
        publishes = publishes and settings.publisher != "null"
        self._publishers = [Publisher(settings, rank) for rank in ranks if publishes]

    def take(self, rank: int, events: list[KvEvent]) -> None:
        changes = [self._index.apply(rank, event) for event in events]
        if self._publishers:
            self._publishers[rank].publish([event for of_rank, _ in changes for event in of_rank])
        if merged := [event for _, of_server in changes for event in of_server]:
            for queue in self._queues:
                with suppress(asyncio.QueueFull):
                    queue.put_nowait(merged)

    async def subscribe(self) -> AsyncGenerator[list[Event], None]:
        """The whole server's events. A batch that opens with a clear goes on to list all that is held."""
        while True:
            queue: asyncio.Queue[list[Event]] = asyncio.Queue(MOST_UNREAD)
            self._queues.add(queue)
            try:
                yield self._index.everything()
                while not queue.full():
                    yield await queue.get()
            finally:
                self._queues.remove(queue)

    def close(self) -> None:
        for publisher in self._publishers:
            publisher.close()
