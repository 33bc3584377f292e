"""Draft pruning in plain torch.

A draft's chance starts from its head's confidence. It is then shifted by how much more or less often this
sequence's recent drafts at that position were right than their confidences promised.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.batching import NO_DRAFT, SlotTables

DEFAULT_LOGIT = 1.5  # the confidence of a drafter that gives none: a chance of 0.82
DECAY = 0.95  # what is kept of a position's tallies each time it is tried
PRIOR = 0.5  # added to every count
POOLED_TRIES = 2  # a position that was tried less than this goes mostly by all the positions together


@dataclass(frozen=True)
class PrunerSpec:
    max_drafts: int
    least_chance: float  # of being accepted, which needs all the drafts before it to be right too


class DraftRecord(NamedTuple):
    """For each slot and draft position: its latest draft, pruned or not, and how the earlier ones fared."""

    drafts: Tensor  # int32
    promised: Tensor  # the latest draft's confidence, as a probability
    tried: Tensor
    right: Tensor
    expected: Tensor  # the sum of what was promised for those that were tried

    @classmethod
    def empty(cls, slots: int, max_drafts: int, device: torch.device) -> Self:
        drafts = torch.full((slots, max_drafts), NO_DRAFT, dtype=torch.int32, device=device)
        return cls(drafts, *(torch.zeros(slots, max_drafts, device=device) for _ in range(4)))


class DraftedStep(NamedTuple):
    slots: Tensor  # those that it sampled: its decodes, and then newcomers
    decodes: int
    accepted: Tensor  # for each of them, the drafts that it confirmed
    drafts: int  # how many new ones follow each one's history
    confidences: Tensor | None  # float32 [drafts, slots]: logits


def _shift(tried: Tensor, right: Tensor, expected: Tensor) -> Tensor:
    """The log of the odds that were seen over those that were promised."""
    seen, promised = ((PRIOR + hits) / (PRIOR + tried - hits) for hits in (right, expected))
    return (seen / promised).log()


class Pruner(Kernel[PrunerSpec]):
    capturable = True

    def __init__(self, spec: PrunerSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, tables: SlotTables, record: DraftRecord, step: DraftedStep) -> Tensor:
        """Put `NO_DRAFT` in place of unlikely drafts and of those not made.

        Returns [slots, max_drafts]: the drafts before pruning, with 0 where there was none.
        """
        slots, accepted = step.slots[:, None], step.accepted[: len(step.slots), None]
        depths = torch.arange(self.spec.max_drafts, device=slots.device)
        ahead, live = tables.lengths[slots] + depths, slots != 0
        decoding = torch.arange(len(slots), device=slots.device)[:, None] < step.decodes
        drafts, promised, *tallies = (table[slots, depths] for table in record)

        # The token after the accepted drafts also judges a draft that was pruned, so a sequence can recover.
        judged = (depths <= accepted) & (drafts != NO_DRAFT)
        matches = drafts == tables.history[slots, (ahead - 1 - accepted).clamp(min=0)]
        tallies = [
            torch.where(judged, DECAY * tally + outcome, tally) * (decoding & live)
            for tally, outcome in zip(tallies, (judged, matches, promised), strict=True)
        ]
        pooled = _shift(*(tally.sum(dim=1, keepdim=True) for tally in tallies))
        shifts = pooled.lerp(_shift(*tallies), tallies[0] / (tallies[0] + POOLED_TRIES))

        logits = torch.full_like(promised, DEFAULT_LOGIT)
        if step.confidences is not None:
            logits[:, : step.drafts] = step.confidences.T.nan_to_num(DEFAULT_LOGIT)
        likely = (logits + shifts).sigmoid().cumprod(dim=1) >= self.spec.least_chance
        drafts = torch.where(live & (depths < step.drafts), tables.history[slots, ahead], NO_DRAFT)
        tables.history[slots, ahead] = torch.where(likely, drafts, NO_DRAFT) * live
        for table, new in zip(record, (drafts, logits.sigmoid() * live, *tallies), strict=True):
            table[slots, depths] = new
        return drafts.clamp(min=0)
