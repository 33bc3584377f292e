"""The pages that the ranks hold, kept so that a subscriber who comes late can be told all of them."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from msgspec import Struct

from moeserve.ipc.kv_events import KvEvent, Medium, PagesComputed, PagesEvicted, PagesSaved

# Bounds one event, and so one message.
MOST_TOKENS = 2**15


class BlockStored(Struct, tag=True, omit_defaults=True):
    """This and the next two are vLLM's events, as they go on the wire."""

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: Medium
    lora_name: None
    extra_keys: list[Any] | None = None  # a prompt's first block has its salt here


class BlockRemoved(Struct, tag=True):
    block_hashes: list[int]
    medium: Medium


class AllBlocksCleared(Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


@dataclass(slots=True)
class CachedBlock:
    parent: int | None
    tokens: "array[int]"
    salt: str | None
    copies: set[tuple[int, Medium]] = field(default_factory=set)  # by rank

    @property
    def media(self) -> list[Medium]:
        return sorted({medium for _, medium in self.copies}, reverse=True)


class BlockIndex:
    def __init__(self) -> None:
        self._blocks: dict[int, CachedBlock] = {}

    def apply(self, rank: int, event: KvEvent) -> tuple[list[Event], list[Event]]:
        """What it changes for its rank, and for the server as a whole."""
        if isinstance(event, PagesComputed):
            size, parent = len(event.token_ids) // len(event.hashes), event.parent
            for index, name in enumerate(event.hashes):
                tokens = array("I", event.token_ids[index * size : (index + 1) * size])
                self._blocks.setdefault(name, CachedBlock(parent, tokens, event.salt))
                parent = name
            return self._add(event.hashes, rank, "GPU")
        if isinstance(event, PagesSaved):
            return self._add(event.hashes, rank, "CPU")
        if isinstance(event, PagesEvicted):
            return [BlockRemoved(event.hashes, event.medium)], self._remove(event.hashes, rank, event.medium)
        lost = self._remove(list(self._blocks), rank, "GPU") + self._remove(list(self._blocks), rank, "CPU")
        return [AllBlocksCleared()], lost if self._blocks else [AllBlocksCleared()]

    def everything(self) -> list[Event]:
        """Events that bring any subscriber up to date. Parents come before their children."""
        blocks, children = self._blocks, defaultdict(list)
        for name, block in blocks.items():
            children[block.parent if block.parent in blocks else None].append(name)
        order, stack = [], children[None]
        while stack:
            order.append(name := stack.pop())
            stack += children[name]
        events: list[Event] = [AllBlocksCleared()]
        for media, group in groupby(order, lambda name: blocks[name].media):
            names = list(group)
            events += [event for medium in media for event in self._stored(names, medium)]
        return events

    def _add(self, names: list[int], rank: int, medium: Medium) -> tuple[list[Event], list[Event]]:
        new = [name for name in names if medium not in self._blocks[name].media]
        for name in names:
            self._blocks[name].copies.add((rank, medium))
        events = list(self._stored(names, medium))
        return events, events if new == names else list(self._stored(new, medium))

    def _remove(self, names: Iterable[int], rank: int, medium: Medium) -> list[Event]:
        lost = []
        for name in names:
            if (rank, medium) in (block := self._blocks[name]).copies:
                block.copies.remove((rank, medium))
                if medium not in block.media:
                    lost.append(name)
                if not block.copies:
                    del self._blocks[name]
        return [BlockRemoved(lost[at : at + MOST_TOKENS], medium) for at in range(0, len(lost), MOST_TOKENS)]

    def _stored(self, names: list[int], medium: Medium) -> Iterator[Event]:
        """One event for each run of blocks that follow each other."""
        run = None
        for name in names:
            block = self._blocks[name]
            if run is None or run.block_hashes[-1] != block.parent or len(run.token_ids) >= MOST_TOKENS:
                if run:
                    yield run
                run = BlockStored([], block.parent, [], len(block.tokens), None, medium, None)
            if block.parent is None and block.salt is not None:
                run.extra_keys = [[block.salt]]
            elif run.extra_keys:
                run.extra_keys.append(None)
            run.block_hashes.append(name)
            run.token_ids += block.tokens
        if run:
            yield run
