"""The two kinds of storage that a model may declare. Their contents are opaque to the engine."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class PagedPool:
    """Grows with a sequence. Allocated as [pages, *shape]; all pools share one page table."""

    name: str
    shape: tuple[int, ...]  # of one page
    dtype: torch.dtype
    tokens_read: int | None = None  # under sparse attention, the most tokens' rows that one query reads
    kv_heads: range | None = None  # this rank's, along axis 1: workers may then shard them differently


@dataclass(frozen=True)
class SlotPool:
    """One entry for each running sequence, zeroed or restored on admission. Allocated as [slots, *shape].

    Its layer must also write snapshots. Where `Chunks.cuts` names one, that entry of `Batch.snapshots` holds
    the slot as it was before the step, and must be brought up to the cut. Hits resume only at a page's edge.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


Pool = PagedPool | SlotPool


def entry_bytes(pool: Pool) -> int:
    """The size of one page, or of one slot."""
    return math.prod(pool.shape) * pool.dtype.itemsize
