"""Expert parallelism's kernels: finding each expert's place, and packing tokens for the wire and back."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.moe.dispatch.reference import ExpertMap, ExpertMapSpec, Packed, Permute, PermuteSpec
from moeserve_kernels.ops.moe.dispatch.triton_expert_map import TritonExpertMap
from moeserve_kernels.ops.moe.dispatch.triton_permute import TritonPermute
from moeserve_kernels.ops.moe.routing import Routing

__all__ = ["EXPERT_MAP", "PERMUTE", "ExpertMap", "ExpertMapSpec", "Packed", "Permute", "PermuteSpec"]

PROBE_TOKENS = 19


def _probe_topk_ids(choices: int, top_k: int, device: torch.device) -> Tensor:
    """Distinct top-k ids for each token. The second token goes nowhere."""
    ids = torch.rand(PROBE_TOKENS, choices, generator=torch.Generator().manual_seed(0)).topk(top_k).indices
    ids[1] = -1
    return ids.to(device, torch.int32)


def _describe_expert_map(spec: ExpertMapSpec) -> str:
    return f"top {spec.top_k} of {len(spec.table)}"


def _probe_expert_map(locate: ExpertMap, spec: ExpertMapSpec) -> list[Tensor]:
    counts = spec.table.new_zeros(int(spec.table.max()) + 1, dtype=torch.int64)
    places = locate(_probe_topk_ids(len(spec.table), spec.top_k, counts.device), counts)
    return [places.float(), counts.float()]


def _describe_permute(spec: PermuteSpec) -> str:
    return (
        f"{spec.channels} {spec.format or 'plain'}, top {spec.top_k} of {spec.ranks}x{spec.places_per_rank}"
    )


def _probe_permute(permute: Permute, spec: PermuteSpec) -> list[Tensor]:
    target = permute.target
    x = probe_rows(target, PROBE_TOKENS, spec.channels)
    places = _probe_topk_ids(spec.ranks * spec.places_per_rank, spec.top_k, target.device)
    routing = Routing(places, probe_rows(target, *places.shape).float())
    returned = probe_rows(target, spec.ranks * (PROBE_TOKENS + 2), spec.channels)
    results = []
    for capacity, shared in ((None, None), (PROBE_TOKENS + 2, x)):
        packets, slots, counts = permute.pack(x, routing, capacity)
        rows, local = permute.unpack(packets)
        # Each token's packets. The clamp is for compiling ahead, when nothing has been written.
        numbers, sent = slots.clamp(0, len(packets) - 1), (slots >= 0)[..., None]
        results += [torch.where(sent, part[numbers], 0) for part in (as_seen(rows), *local)]
        results += [
            slots,
            local.experts if counts is None else counts,
            permute.combine(returned, slots, shared),
        ]
    return [result.float() for result in results]


EXPERT_MAP = Operation("locator", (TritonExpertMap,), ExpertMap, _describe_expert_map, _probe_expert_map)
PERMUTE = Operation("packer", (TritonPermute,), Permute, _describe_permute, _probe_permute)
