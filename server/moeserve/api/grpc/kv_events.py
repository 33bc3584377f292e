"""The stream of SubscribeKvEvents."""

import time
from collections.abc import Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from grpc.aio import ServicerContext as Context
from smg_grpc_proto.generated import common_pb2 as pb

from moeserve.frontend.kv_events.hub import KvEventHub
from moeserve.frontend.kv_events.index import BlockRemoved, BlockStored, Event

_TIERS = {"GPU": pb.KV_CACHE_TIER_DEVICE, "CPU": pb.KV_CACHE_TIER_HOST}
_LEVELS = {"GPU": 0, "CPU": 1}
_MESSAGE_BYTES = 2**19


async def stream_kv_events(hub: KvEventHub, last_seen: int, context: Context) -> None:
    """Each stream opens with all that is held, so it only has to number its batches on from `last_seen`."""
    numbers, event_ids = count(last_seen % 2**63 + 1), count()
    async with aclosing(hub.subscribe()) as batches:
        async for events in batches:
            for batch in _batches(events, event_ids):
                batch.sequence_number, batch.timestamp = next(numbers), time.time()
                await context.write(batch)


def _batches(events: list[Event], event_ids: Iterator[int]) -> Iterator[Any]:
    batch, size = pb.KvEventBatch(), 0
    for event in events:
        if size > _MESSAGE_BYTES:
            yield batch
            batch, size = pb.KvEventBatch(), 0
        size += batch.events.add(event_id=next(event_ids), **_data(event)).ByteSize()
    yield batch


def _data(event: Event) -> dict[str, Any]:
    if not isinstance(event, BlockStored | BlockRemoved):
        return {"cleared": {}}
    hashes, level = [_signed(name) for name in event.block_hashes], _LEVELS[event.medium]
    place = {"tier": _TIERS[event.medium], "medium": event.medium}
    if isinstance(event, BlockRemoved):
        return {"removed": {"block_hashes": hashes, "cache_level": level, **place}}
    size, parent = event.block_size, event.parent_block_hash
    blocks = [
        pb.KvBlock(
            block_hash=name,
            token_ids=event.token_ids[i * size : (i + 1) * size],
            block_size=size,
            cache_level=level,
        )
        for i, name in enumerate(hashes)
    ]
    stored = pb.KvBlocksStored(
        blocks=blocks,
        parent_block_hash=None if parent is None else _signed(parent),
        cache_salt=event.extra_keys[0][0] if event.extra_keys else None,
        **place,
    )
    return {"stored": stored}


def _signed(name: int) -> int:
    return name - (name >> 63 << 64)
