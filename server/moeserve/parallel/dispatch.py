"""Takes tokens to the ranks that hold their experts, and brings the results back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from moeserve.parallel.group import AsyncResult, Group
from moeserve.parallel.mesh import Meshes
from moeserve.parallel.overlap import Resumable
from moeserve_kernels.formats.activations import Activations, Fp8Activations
from moeserve_kernels.ops.moe.dispatch import Permute
from moeserve_kernels.ops.moe.experts import Experts, Shared
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll

# The experts' scratch memory grows with their rows, and NCCL may bring every other rank's whole batch.
EXPERT_ROWS_AT_ONCE = 16384

# Waits for the results of this rank's tokens, and gives their sum with the shared expert's rows added.
Finish = Callable[[Tensor | None], Tensor]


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

    def reply(self, results: Tensor) -> Finish:
        """Start to send back a row for each packet that arrived."""
        returned = self.hop.group.all_to_all(results, self.due, self.sent)
        return lambda shared: self.hop.permute.combine(returned(), self.slots, shared)


@dataclass(frozen=True)
class Dispatcher:
    meshes: Meshes
    hops: Sequence[Stage]
    experts: Experts
    peers: PeerAllToAll | None  # takes the place of the last hop, which lies within a node
    layer: str

    def __call__(
        self,
        x: Activations,
        routing: Routing,
        shared: Shared | None,
        max_tokens: int,
        fixed_shapes: bool,
    ) -> Resumable[Tensor]:
        """This tensor-parallel rank's part of the layer's output. `routing` holds places.

        The ranks of a tensor group have the same tokens, so each sends only its share of them.
        It yields only around the first hop's collectives, so peer memory never holds two halves of a step.
        """
        tensor, mode, tokens = self.meshes.tensor, self.meshes.dispatch, len(routing.experts)
        capacity, share = -(-max_tokens // tensor.size), tensor.shard(tokens)
        rows, routing = _rows_of(x, routing, share)
        if self.peers and len(self.hops) == 1:
            finish = self._send_to_peers(self.peers, rows, routing, capacity)
            output = shared() if shared else None  # while the tokens are in flight
        else:
            fixed = mode == "low-latency" or (mode == "auto" and fixed_shapes)
            trip = self.hops[0].send(rows, routing, capacity if fixed else None)
            output = shared() if shared else None
            yield
            finish = trip.reply(self._serve(trip.arrival(), self.hops, capacity, fixed))
            yield
        if tensor.size == 1:
            return finish(output)
        own = finish(None if output is None else output[share])
        if output is None:
            output = own.new_zeros(tokens, own.shape[1])
        output[share] = own
        return output

    def _send_to_peers(self, peers: PeerAllToAll, x: Activations, routing: Routing, capacity: int) -> Finish:
        """More tokens than the window holds go in equal rounds, each after the last has come back."""
        places, rounds = self.hops[-1].permute.spec.places_per_rank, -(-capacity // peers.layout.rows)
        each = -(-capacity // rounds)
        parts = [slice(first, first + each) for first in range(0, capacity, each)]
        sends = (peers.send(*_rows_of(x, routing, part), places, each, self.layer) for part in parts)
        first = next(sends)

        def finish(shared: Tensor | None) -> Tensor:
            output = routing.weights.new_empty(
                len(routing.experts), peers.layout.channels, dtype=torch.bfloat16
            )
            for part, sent in zip(parts, chain([first], sends), strict=True):
                rows, local = peers.receive(sent)
                peers.reply(sent, self.experts.unweighted(rows, local.experts), local)
                peers.combine(sent, output[part], None if shared is None else shared[part])
            return output

        return finish

    def _serve(self, packets: Tensor, hops: Sequence[Stage], capacity: int, fixed: bool) -> Tensor:
        """For each packet that came by the first hop, the weighted sum over the experts that it names.

        No rank sent more than `capacity` tokens.
        """
        unpack, onward, most = hops[0].permute.unpack, hops[1:], capacity * hops[0].group.size
        if onward and self.peers:
            return self._send_to_peers(self.peers, *unpack(packets), most)(None)
        if onward:
            trip = onward[0].send(*unpack(packets), most if fixed else None)
            return trip.reply(self._serve(trip.arrival(), onward, most, fixed))(None)
        results = [self.experts(*unpack(part)) for part in packets.split(EXPERT_ROWS_AT_ONCE)]
        return torch.cat(results) if len(results) > 1 else results[0]


def _rows_of(x: Activations, routing: Routing, rows: slice) -> tuple[Activations, Routing]:
    if rows.start == 0 and rows.stop >= len(routing.experts):
        return x, routing
    if isinstance(x, Tensor):
        x = x[rows]
    else:
        x = Fp8Activations(
            x.values[rows], x.scales[rows], x.format, None if x.plain is None else x.plain[rows]
        )
    return x, Routing(routing.experts[rows], routing.weights[rows])
