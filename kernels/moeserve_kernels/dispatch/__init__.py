"""Expert parallelism's kernels: finding each expert's place, and packing tokens for the wire and back."""

import torch
from torch import Tensor

from moeserve_kernels.dispatch.reference import Locator, LocatorSpec, Packed, Packer, PackerSpec
from moeserve_kernels.dispatch.triton_locator import TritonLocator
from moeserve_kernels.dispatch.triton_packer import TritonPacker
from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.routing import Routing
from moeserve_kernels.rows import as_seen

__all__ = ["LOCATOR", "PACKER", "Locator", "LocatorSpec", "Packed", "Packer", "PackerSpec"]

PROBE_TOKENS = 19


def _probe_picks(choices: int, top_k: int, device: torch.device) -> Tensor:
    """Distinct picks for each token. The second token goes nowhere."""
    picks = torch.rand(PROBE_TOKENS, choices, generator=torch.Generator().manual_seed(0)).topk(top_k).indices
    picks[1] = -1
    return picks.to(device, torch.int32)


def _describe_locator(spec: LocatorSpec) -> str:
    return f"top {spec.top_k} of {len(spec.table)}"


def _probe_locator(locate: Locator, spec: LocatorSpec) -> list[Tensor]:
    counts = spec.table.new_zeros(int(spec.table.max()) + 1, dtype=torch.int64)
    places = locate(_probe_picks(len(spec.table), spec.top_k, counts.device), counts)
    return [places.float(), counts.float()]


def _describe_packer(spec: PackerSpec) -> str:
    return (
        f"{spec.channels} {spec.format or 'plain'}, top {spec.top_k} of {spec.ranks}x{spec.places_per_rank}"
    )


def _probe_packer(packer: Packer, spec: PackerSpec) -> list[Tensor]:
    target = packer.target
    x = probe_rows(target, PROBE_TOKENS, spec.channels)
    places = _probe_picks(spec.ranks * spec.places_per_rank, spec.top_k, target.device)
    routing = Routing(places, probe_rows(target, *places.shape).float())
    returned = probe_rows(target, spec.ranks * (PROBE_TOKENS + 2), spec.channels)
    results = []
    for capacity, shared in ((None, None), (PROBE_TOKENS + 2, x)):
        packets, slots, counts = packer.pack(x, routing, capacity)
        rows, local = packer.unpack(packets)
        # Each token's packets. The clamp is for compiling ahead, when nothing has been written.
        numbers, sent = slots.clamp(0, len(packets) - 1), (slots >= 0)[..., None]
        results += [torch.where(sent, part[numbers], 0) for part in (as_seen(rows), *local)]
        results += [
            slots,
            local.experts if counts is None else counts,
            packer.combine(returned, slots, shared),
        ]
    return [result.float() for result in results]


LOCATOR = Operation("locator", (TritonLocator,), Locator, _describe_locator, _probe_locator)
PACKER = Operation("packer", (TritonPacker,), Packer, _describe_packer, _probe_packer)
