"""Turns the drafts that are unlikely to be accepted into padding, which is routed to no expert."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation
from moeserve_kernels.ops.step.batching import SlotTables
from moeserve_kernels.ops.step.draft_pruning.reference import DraftedStep, DraftRecord, Pruner, PrunerSpec
from moeserve_kernels.ops.step.draft_pruning.triton_pruner import TritonPruner

__all__ = ["PRUNER", "DraftRecord", "DraftedStep", "Pruner", "PrunerSpec"]


def _probe(pruner: Pruner, spec: PrunerSpec) -> list[Tensor]:
    device, most, generator = pruner.target.device, spec.max_drafts, torch.Generator().manual_seed(0)

    def ints(values: object) -> Tensor:
        return torch.as_tensor(values).to(device, torch.int32)

    history, lengths = ints(torch.randint(3, (5, 4 * most + 5), generator=generator)), ints([0, 1, 1, 1, 1])
    history[0], slots, results = 0, ints([3, 0, 1, 4, 2]), []
    record = DraftRecord.empty(5, most, device)
    for count, confident in (most, True), (most - 1, False), (most, True):
        accepted = ints([most, 0, 1, 0, 0])
        lengths[slots] += (1 + accepted) * (slots != 0)
        confidences = 3 * torch.randn(count, 5, generator=generator).to(device) if confident else None
        tables = SlotTables(history, lengths, page_table=history, rope_shifts=lengths)
        results.append(pruner(tables, record, DraftedStep(slots, 4, accepted, count, confidences)))
    return [result.float() for result in (torch.cat(results), history, *record)]


PRUNER = Operation("draft pruning", (TritonPruner,), Pruner, lambda spec: f"{spec.max_drafts} drafts", _probe)
