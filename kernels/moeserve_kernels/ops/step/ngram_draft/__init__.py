"""Drafts that need no model: a sequence's ending is looked up earlier in that sequence."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation
from moeserve_kernels.ops.step.batching import SlotTables
from moeserve_kernels.ops.step.ngram_draft.reference import NgramDraft, NgramDraftSpec
from moeserve_kernels.ops.step.ngram_draft.triton_lookup import TritonNgramDraft

__all__ = ["NGRAM_DRAFT", "NgramDraft", "NgramDraftSpec"]


def _describe(spec: NgramDraftSpec) -> str:
    return f"{spec.drafts} drafts after {spec.shortest} to {spec.longest} tokens"


def _probe(lookup: NgramDraft, spec: NgramDraftSpec) -> list[Tensor]:
    device, length = lookup.target.device, 100
    generator = torch.Generator().manual_seed(0)
    history = torch.stack(
        [torch.randint(n, (length + spec.drafts,), generator=generator) for n in (1, 1, 3, 200)]
    )
    lengths, slots = torch.tensor([0, length, length, length]), torch.arange(4)
    history, lengths, slots = (x.to(device, torch.int32) for x in (history, lengths, slots))
    lookup(SlotTables(history, lengths, page_table=history, rope_shifts=lengths), slots)
    return [history.float()]


NGRAM_DRAFT = Operation("n-gram lookup", (TritonNgramDraft,), NgramDraft, _describe, _probe)
