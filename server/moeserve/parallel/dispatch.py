"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.parallel.group import AsyncResult, Group
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.formats.activations import Activations, Fp8Activations
from moeserve_kernels.ops.moe.dispatch import Permute
from moeserve_kernels.ops.moe.experts import Experts, Shared
from moeserve_kernels.ops.moe.routing import Routing

# The experts' scratch memory grows with their rows, and a rank may be sent every other rank's whole batch.
EXPERT_ROWS_AT_ONCE = 16384


@dataclass(frozen=True)
class Stage:
    """An exchange among one group's ranks, in either mode."""

    group: Group
    permute: Permute

    def send(self, x: Activations, routing: Routing, capacity: int | None) -> "DispatchHandle":
        """Low latency, with a `capacity`: room for that many tokens on every rank, so a graph can hold it.

        High throughput, without: only the packets that are needed, their counts read on the host.
        """
        assert capacity is None or len(routing.experts) <= capacity
        packets, slots, counts = self.permute.pack(x, routing, capacity)
        if counts is None:
            return DispatchHandle(self, self.group.all_to_all(packets), slots)
        sent, due = torch.stack((counts, self.group.all_to_all(counts)())).tolist()
        return DispatchHandle(self, self.group.all_to_all(packets[: sum(sent)], sent, due), slots, sent, due)


@dataclass(frozen=True)
class DispatchHandle:
    """Packets in flight, and what it takes to bring their results home."""

    hop: Stage
    arrival: AsyncResult
    slots: Tensor
    sent: list[int] | None = None
    due: list[int] | None = None

    def finish(self, results: Tensor, shared: Tensor | None = None) -> Tensor:
        """Send back a row for each packet that arrived, and sum those that come back."""
        returned = self.hop.group.all_to_all(results, self.due, self.sent)()
        return self.hop.permute.combine(returned, self.slots, shared)


@dataclass(frozen=True)
class Dispatcher:
    meshes: Meshes
    hops: Sequence[Stage]
    experts: Experts

    def __call__(
        self,
        x: Activations,
        routing: Routing,
        shared: Shared | None,
        max_tokens: int,
        fixed_shapes: bool,
    ) -> Tensor:
        """This tensor-parallel rank's part of the layer's output. `routing` holds places.

        The ranks of a tensor group have the same tokens, so each sends only its share of them.
        """
        tensor, mode, tokens = self.meshes.tensor, self.meshes.dispatch, len(routing.experts)
        fixed = mode == "low-latency" or (mode == "auto" and fixed_shapes)
        capacity, share = -(-max_tokens // tensor.size) if fixed else None, tensor.shard(tokens)
        trip = self.hops[0].send(*_rows_of(x, routing, share), capacity)
        output = shared() if shared else None  # while the tokens are in flight
        results = self._serve(trip.arrival(), self.hops, fixed)
        if tensor.size == 1:
            return trip.finish(results, output)
        if output is None:
            output = results.new_zeros(tokens, results.shape[1])
        output[share] = trip.finish(results, output[share])
        return output

    def _serve(self, packets: Tensor, hops: Sequence[Stage], fixed: bool) -> Tensor:
        """For each packet that came by the first hop, the weighted sum over the experts that it names."""
        unpack, onward = hops[0].permute.unpack, hops[1:]
        if onward:
            trip = onward[0].send(*unpack(packets), len(packets) if fixed else None)
            return trip.finish(self._serve(trip.arrival(), onward, fixed))
        results = [self.experts(*unpack(part)) for part in packets.split(EXPERT_ROWS_AT_ONCE)]
        return torch.cat(results) if len(results) > 1 else results[0]


def _rows_of(x: Activations, routing: Routing, rows: slice) -> tuple[Activations, Routing]:
    if rows == slice(0, len(routing.experts)):
        return x, routing
    if isinstance(x, Tensor):
        x = x[rows]
    else:
        x = Fp8Activations(
            x.values[rows], x.scales[rows], x.format, None if x.plain is None else x.plain[rows]
        )
    return x, Routing(routing.experts[rows], routing.weights[rows])
