"""N-gram lookup in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.batching import NO_DRAFT, SlotTables


@dataclass(frozen=True)
class NgramDraftSpec:
    shortest: int  # n-gram that counts as a match
    longest: int
    drafts: int


class NgramDraft(Kernel[NgramDraftSpec]):
    def __init__(self, spec: NgramDraftSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, tables: SlotTables, slots: Tensor) -> None:
        """Write drafts after each sequence's tokens: what followed its ending when that last occurred.

        The longest match wins, and then the latest. A copy that reaches the end goes on repeating.
        """
        for slot in filter(None, slots.tolist()):
            length = int(tables.lengths[slot])
            tokens, drafts = (
                tables.history[slot, :length],
                tables.history[slot, length : length + self.spec.drafts],
            )
            drafts.fill_(NO_DRAFT)
            for size in range(min(self.spec.longest, length - 1), self.spec.shortest - 1, -1):
                matches = (tokens[:-1].unfold(0, size, 1) == tokens[-size:]).all(dim=1).nonzero()
                if len(matches):
                    following = tokens[int(matches[-1]) + size :]
                    drafts.copy_(following[torch.arange(len(drafts), device=tokens.device) % len(following)])
                    break
