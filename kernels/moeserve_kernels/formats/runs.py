"""Where each token stands among its sequence's tokens of this step, for state that is kept in rings."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.formats.paging import PagedBatch


@dataclass(frozen=True)
class Runs:
    """Every field is int32 [tokens]. Building it never reads the device on the host."""

    positions: Tensor
    slots: Tensor  # 0 for padding
    sequences: Tensor  # its sequence's number in the step, decodes first
    before: Tensor  # tokens of its sequence that precede it in this step
    after: Tensor

    @classmethod
    def of(cls, batch: PagedBatch) -> "Runs":
        tokens = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
        slots, starts, end = [tokens[:0]], [], 0
        if decodes := batch.decodes:
            end = decodes.num_tokens
            slots.append(decodes.slots)
            starts.append(tokens[: end : decodes.width])
        if batch.chunks:
            slots.append(batch.chunks.slots)
        bounds = torch.cat([*starts, batch.chunks.starts if batch.chunks else tokens.new_full((1,), end)])
        sequences = torch.searchsorted(bounds, tokens, right=True, out_int32=True) - 1
        before, after = tokens - bounds[sequences], bounds[sequences + 1] - 1 - tokens
        return cls(batch.positions, torch.cat(slots)[sequences], sequences, before, after)

    def ring_rows(self, size: int) -> Tensor:
        """Each token's row in rings of `size`, one for each slot; -1 where this step would overwrite it."""
        kept = (self.slots != 0) & (self.after < size)
        return torch.where(kept, self.slots * size + self.positions % size, -1)


def snapshot_rows(batch: PagedBatch, size: int) -> Tensor:
    """As `Runs.ring_rows`, in the rings of the snapshots that the step's chunks are cut for."""
    chunks, runs = batch.chunks, batch.plan(Runs.of)
    assert chunks is not None and chunks.cuts is not None
    by_sequence = pad(chunks.cuts, (0, 0, len(batch.decodes.slots) if batch.decodes else 0, 0))
    snapshots, cuts = by_sequence[runs.sequences].unbind(dim=1)
    kept = (runs.before < cuts) & (runs.before >= cuts - size)
    return torch.where(kept, snapshots * size + runs.positions % size, -1)
