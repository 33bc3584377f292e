"""The storage that the model declared: pages, slots, and snapshots of slots."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moeserve.engine.runner.transfer import upload, zeros
from moeserve.layers.caches import PagedPool, Pool, entry_bytes
from moeserve.scheduler.plan import Admission, Capacity, Chunk


class Pools:
    def __init__(self, declared: Sequence[Pool], capacity: Capacity, device: torch.device) -> None:
        self.by_name: dict[str, Tensor] = {}
        self._device = device
        self._slots: list[Tensor] = []  # these two hold bytes, which any type can be copied as
        self._snapshots: list[Tensor] = []
        for pool in declared:
            paged = isinstance(pool, PagedPool)
            entries = 1 + (capacity.num_pages if paged else capacity.num_slots)
            raw = zeros((entries, entry_bytes(pool)), torch.uint8, device)
            self.by_name[pool.name] = raw.view(pool.dtype).view(entries, *pool.shape)
            if not paged:
                self._slots.append(raw)
                self._snapshots.append(
                    zeros((capacity.num_snapshots, entry_bytes(pool)), torch.uint8, device)
                )

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Clear each newcomer's slot, or restore it from its snapshot."""
        if not (self._slots and admissions):
            return
        if fresh := [each.slot for each in admissions if each.snapshot is None]:
            (slots,) = upload(self._device, np.array(fresh, np.int64))
            for pool in self._slots:
                pool.index_fill_(0, slots, 0)
        restored = [(each.snapshot, each.slot) for each in admissions if each.snapshot is not None]
        self._copy(self._snapshots, self._slots, restored)

    def save_snapshots(self, chunks: Sequence[Chunk]) -> None:
        saved = [(chunk.slot, chunk.snapshot) for chunk in chunks if chunk.snapshot is not None]
        self._copy(self._slots, self._snapshots, saved)

    def _copy(self, sources: list[Tensor], targets: list[Tensor], pairs: list[tuple[int, int]]) -> None:
        if pairs:
            read, written = upload(self._device, *np.array(pairs, np.int64).T)
            for source, target in zip(sources, targets, strict=True):
                target.index_copy_(0, written, source.index_select(0, read))
