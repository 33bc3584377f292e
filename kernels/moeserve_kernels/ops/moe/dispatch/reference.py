"""Both ends of the wire between a token and its experts, in plain torch.

A place is one copy of one expert: rank * places_per_rank + its index on that rank.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8, Activations, Fp8Activations, Fp8Format, in_format
from moeserve_kernels.ops.moe.routing import Routing


@dataclass(frozen=True)
class ExpertMapSpec:
    table: Tensor  # [experts, columns] int32 places; token t uses column t % columns
    top_k: int
    window: range  # results count from its start, and places outside it go nowhere


class ExpertMap(Kernel[ExpertMapSpec]):
    capturable = True

    def __init__(self, spec: ExpertMapSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, chosen: Tensor, counts: Tensor) -> Tensor:
        """The place of each chosen expert. Each id adds 1 to its place in the int64 `counts`."""
        table, window, routed = self.spec.table, self.spec.window, chosen >= 0
        places = table[chosen, torch.arange(len(chosen), device=chosen.device)[:, None] % table.shape[1]]
        counts.index_add_(0, places.flatten(), routed.flatten().long())
        return torch.where(
            routed & (places >= window.start) & (places < window.stop), places - window.start, -1
        )


@dataclass(frozen=True)
class PermuteSpec:
    ranks: int
    places_per_rank: int
    top_k: int
    channels: int
    format: Fp8Format | None  # what the experts take; none for the model's own type


class PacketLayout(NamedTuple):
    """The int32 words of a packet. The row and its scales come first, then local experts and weights."""

    values: int
    scales: int
    total: int  # padded to 16 bytes

    @classmethod
    def of(cls, spec: PermuteSpec, dtype: torch.dtype) -> "PacketLayout":
        values = spec.channels * (1 if spec.format else dtype.itemsize) // 4
        scales = -(-spec.channels // spec.format.group) if spec.format else 0
        return cls(values, scales, -(-(values + scales + 2 * spec.top_k) // 4) * 4)


class Packed(NamedTuple):
    packets: Tensor  # [rows, words] int32, in rank order; rows past the sum of `counts` are undefined
    slots: Tensor  # [tokens, ranks] int32: the packet that takes each token to each rank, or -1
    counts: Tensor | None  # [ranks] int32; none if every rank gets the same number


class Permute(Kernel[PermuteSpec]):
    def __init__(self, spec: PermuteSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec, self.layout = spec, PacketLayout.of(spec, target.dtype)

    def pack(self, rows: Activations, routing: Routing, capacity: int | None = None) -> Packed:
        """One packet for each token and each rank that has a place of its `routing`.

        With a `capacity`, every rank gets that many packets, and the spare ones go to no expert.
        """
        spec, device = self.spec, self.target.device
        homes = routing.experts // spec.places_per_rank
        wanted = (homes == torch.arange(spec.ranks, device=device)[:, None, None]).any(dim=2)
        ranks, tokens = wanted.nonzero(as_tuple=True)
        local = torch.where(
            homes[tokens] == ranks[:, None], routing.experts[tokens] % spec.places_per_rank, -1
        )
        rows = in_format(rows, spec.format)
        parts = [rows.to(self.target.dtype)] if isinstance(rows, Tensor) else [rows.values, rows.scales]
        *body, weights = (part.contiguous().view(torch.int32)[tokens] for part in (*parts, routing.weights))
        packets = torch.cat((*body, local, weights), dim=1)
        packets = pad(packets, (0, self.layout.total - packets.shape[1]))
        numbers = torch.arange(len(tokens), device=device) if capacity is None else ranks * capacity + tokens
        slots = routing.experts.new_full((len(homes), spec.ranks), -1)
        slots[tokens, ranks] = numbers.int()
        if capacity is None:
            return Packed(packets, slots, wanted.sum(dim=1, dtype=torch.int32))
        spread = packets.new_full((spec.ranks * capacity, self.layout.total), -1)
        return Packed(spread.index_copy_(0, numbers, packets), slots, None)

    def unpack(self, packets: Tensor) -> tuple[Activations, Routing]:
        """What the local experts take. A row that goes to no expert has undefined values."""
        spec, layout = self.spec, self.layout
        widths = (layout.values, layout.scales, spec.top_k, spec.top_k)
        values, scales, experts, weights = (
            x.contiguous() for x in packets[:, : sum(widths)].split(widths, 1)
        )
        routing = Routing(experts, torch.where(experts >= 0, weights.view(torch.float32), 0))
        if spec.format is None:
            return values.view(self.target.dtype), routing
        return Fp8Activations(values.view(FP8), scales.view(torch.float32), spec.format), routing

    def combine(self, returned: Tensor, slots: Tensor, shared: Tensor | None = None) -> Tensor:
        """Each token's sum, in rank order, over the rows that came back for its packets, plus `shared`."""
        total = torch.zeros(len(slots), self.spec.channels, device=returned.device)
        for numbers in slots.T:
            (tokens,) = (numbers >= 0).nonzero(as_tuple=True)
            total.index_add_(0, tokens, returned[numbers[tokens]].float())
        return (total if shared is None else total + shared).to(returned.dtype)
