"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.parallel.mesh import Meshes
from moeserve_kernels.dispatch import Packer
from moeserve_kernels.moe import Experts
from moeserve_kernels.routing import Routing
from moeserve_kernels.rows import Fp8Rows, Rows

# The experts' scratch memory grows with their rows, and a rank may be sent every other rank's whole batch.
EXPERT_ROWS_AT_ONCE = 16384


@dataclass(frozen=True)
class Shipment:
    """What one mode of dispatch makes of a batch. Without counts, every rank gets an equal part."""

    packets: Tensor
    slots: Tensor
    sent: list[int] | None = None
    due: list[int] | None = None


@dataclass(frozen=True)
class Dispatcher:
    meshes: Meshes
    packer: Packer
    experts: Experts

    def __call__(
        self,
        x: Rows,
        routing: Routing,
        shared: Callable[[], Tensor | None],
        max_tokens: int,
        fixed_shapes: bool,
    ) -> Tensor:
        """This tensor-parallel rank's part of the layer's output. `routing` holds places.

        The ranks of a tensor group have the same tokens, so each sends only its share of them.
        """
        tensor, group, mode = self.meshes.tensor, self.meshes.expert, self.meshes.dispatch
        tokens = len(routing.experts)
        share = tensor.share(tokens)
        if mode == "low-latency" or (mode == "auto" and fixed_shapes):
            shipment = self._low_latency(*_rows_of(x, routing, share), -(-max_tokens // tensor.size))
        else:
            shipment = self._high_throughput(*_rows_of(x, routing, share))
        arrival = group.exchange(shipment.packets, shipment.sent, shipment.due)
        base = shared()  # while the tokens are in flight
        returned = group.exchange(self._serve(arrival()), shipment.due, shipment.sent)()
        if tensor.size == 1:
            return self.packer.combine(returned, shipment.slots, base)
        output = returned.new_zeros(tokens, returned.shape[1]) if base is None else base
        output[share] = self.packer.combine(returned, shipment.slots, output[share])
        return output

    def _low_latency(self, x: Rows, routing: Routing, capacity: int) -> Shipment:
        """Room for every token on every rank: more bytes, but shapes that a graph can hold."""
        assert len(routing.experts) <= capacity
        packets, slots, _ = self.packer.pack(x, routing, capacity)
        return Shipment(packets, slots)

    def _high_throughput(self, x: Rows, routing: Routing) -> Shipment:
        """Only the packets that are needed, at the price of reading their counts on the host."""
        packets, slots, counts = self.packer.pack(x, routing)
        assert counts is not None
        sent, due = torch.stack((counts, self.meshes.expert.exchange(counts)())).tolist()
        return Shipment(packets[: sum(sent)], slots, sent, due)

    def _serve(self, packets: Tensor) -> Tensor:
        """For each packet, the weighted sum over the experts that it names."""
        results = [self.experts(*self.packer.unpack(part)) for part in packets.split(EXPERT_ROWS_AT_ONCE)]
        return torch.cat(results) if len(results) > 1 else results[0]


def _rows_of(x: Rows, routing: Routing, rows: slice) -> tuple[Rows, Routing]:
    if rows == slice(0, len(routing.experts)):
        return x, routing
    if isinstance(x, Tensor):
        x = x[rows]
    else:
        x = Fp8Rows(x.values[rows], x.scales[rows], x.format, None if x.plain is None else x.plain[rows])
    return x, Routing(routing.experts[rows], routing.weights[rows])
