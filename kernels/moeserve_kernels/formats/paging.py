"""Where a step's tokens sit: on the token axis, in their sequences, and in the paged cache."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

# A kernel that lays contexts end to end may pad each to a multiple of this.
CONTEXT_TILE = 128


def padded_context(length: int) -> int:
    return -(-length // CONTEXT_TILE) * CONTEXT_TILE


@dataclass(frozen=True)
class Decodes:
    """Sequences with `width` queries each, first on the token axis. Only the device knows their lengths."""

    slots: Tensor  # [sequences] int32: rows of the page table
    lengths: Tensor  # [sequences] int32: the context with this step's tokens in it; 0 for padding
    width: int = 1

    @property
    def num_tokens(self) -> int:
        return self.slots.shape[0] * self.width


@dataclass(frozen=True)
class Chunks:
    """Runs of prompt tokens, after the decodes. Padding has slot 0, and may be empty.

    Only the device knows their lengths. The host has bounds, which hold for every replay of a CUDA graph.
    """

    slots: Tensor  # [sequences] int32
    lengths: Tensor  # [sequences] int32: the context with the chunk in it
    starts: Tensor  # [sequences + 1] int32: offsets on the whole step's token axis
    tokens: range  # all of theirs, on that axis
    max_context: int  # no length is greater
    total_context: int  # nor is the sum of their `padded_context`
    # [sequences, 2] int32: a snapshot, and how many of the chunk's tokens it is to cover; 0 for no snapshot.
    cuts: Tensor | None = None


@dataclass(frozen=True)
class Span:
    slot: int
    tokens: slice  # on the token axis
    length: int


@dataclass(frozen=True)
class PagedBatch:
    positions: Tensor  # [tokens] int32: each token's index in its sequence
    rope_positions: Tensor  # [tokens] int32: its row in the table of rotary angles
    cache_rows: Tensor  # [tokens] int32: page * page size + offset; padding points into page 0
    page_table: Tensor  # [slots, pages] int32; entries past a sequence's length may be stale
    decodes: Decodes | None
    chunks: Chunks | None
    _plans: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def plan(self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, made once a step for all the layers that ask.

        It must work on the device, so that a graph repeats it, and be first asked for on the main stream.
        """
        if (key := (make, arguments)) not in self._plans:
            self._plans[key] = make(self, *arguments)
        return self._plans[key]

    def spans(self) -> list[Span]:
        """Every sequence that has a context. It reads the device, so only torch references may call it."""
        runs: list[tuple[int, tuple[int, int], int]] = []
        if decodes := self.decodes:
            starts = range(0, decodes.num_tokens + 1, decodes.width)
            runs += zip(decodes.slots.tolist(), pairwise(starts), decodes.lengths.tolist(), strict=True)
        if chunks := self.chunks:
            bounds = pairwise(chunks.starts.tolist())
            runs += zip(chunks.slots.tolist(), bounds, chunks.lengths.tolist(), strict=True)
        return [Span(slot, slice(*tokens), length) for slot, tokens, length in runs if length]
