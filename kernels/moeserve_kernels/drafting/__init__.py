"""Drafts that need no model: a sequence's ending is looked up earlier in that sequence."""

import torch
from torch import Tensor

from moeserve_kernels.batching import SlotTables
from moeserve_kernels.drafting.reference import Lookup, LookupSpec
from moeserve_kernels.drafting.triton_lookup import TritonLookup
from moeserve_kernels.operation import Operation

__all__ = ["LOOKUP", "Lookup", "LookupSpec"]


def _describe(spec: LookupSpec) -> str:
    return f"{spec.drafts} drafts after {spec.shortest} to {spec.longest} tokens"


def _probe(lookup: Lookup, spec: LookupSpec) -> list[Tensor]:
    device, length = lookup.target.device, 100
    generator = torch.Generator().manual_seed(0)
    history = torch.stack(
        [torch.randint(n, (length + spec.drafts,), generator=generator) for n in (1, 1, 3, 200)]
    )
    lengths, slots = torch.tensor([0, length, length, length]), torch.arange(4)
    history, lengths, slots = (x.to(device, torch.int32) for x in (history, lengths, slots))
    lookup(SlotTables(history, lengths, page_table=history), slots)
    return [history.float()]


LOOKUP = Operation("n-gram lookup", (TritonLookup,), Lookup, _describe, _probe)
