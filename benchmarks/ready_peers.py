"""Rank 0 of a node of eight on one GPU, with its peers' packets already there. Nothing crosses a link.

Each exchange of a graph has a window of its own, so all can be rewound before the clock starts. The rank
stores into seven more windows on the same card, and still waits for the packets that it sends to itself.
"""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from moeserve.parallel.links import ALL_REDUCE_ROWS
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import ROW_BYTES, PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import Window, window_bytes
from moeserve_kernels.ops.residual.norm import Norm

RANKS = 8
HEAD_START_CYCLES = 3_000_000  # in which the host queues the work


class AnyLayer(Window):
    """The same packets serve every layer."""

    def site(self, name: str) -> int:
        return super().site("")


class ReadyPeers:
    """Stands in for a transport. Each call of its method `opens` takes the next window."""

    def __init__(
        self, build: Callable[[Window], Any], opens: str, size: int, flag_bytes: int, exchanges: int
    ) -> None:
        memory = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(exchanges + RANKS - 1)]
        own, others = memory[:exchanges], memory[exchanges:]

        def rank(index: int, first: Tensor) -> Any:
            node = first, *others
            return build(AnyLayer(index, node[index], [block.data_ptr() for block in node], patience=0))

        self.own = [rank(0, block) for block in own]
        self.others = [rank(index, own[0]) for index in range(1, RANKS)]
        self._opens, self._turns, self._current = opens, cycle(self.own), self.own[0]
        self._flags = own[0][:flag_bytes].clone()

    def __getattr__(self, name: str) -> Any:
        if name == self._opens:
            self._current = next(self._turns)
        return getattr(self._current, name)

    def deliver(self, exchange: Callable[[Any], object]) -> None:
        """Each peer takes its part, giving up on whatever it waits for."""
        first = self.own[0].window.memory
        for rank in self.own[0], *self.others:
            rank.window.memory[: len(self._flags)] = 0
        for rank in self.others:
            exchange(rank)
        self.own[0].window.fault.zero_()
        self._flags.copy_(first[: len(self._flags)])
        for rank in self.own:
            rank.window.memory.copy_(first)
            rank.window.set_patience(0.1)

    def seconds(self, work: Callable[[], object]) -> float:
        """The GPU's time for work that uses no window twice."""
        for rank in self.own:
            rank.window.memory[: len(self._flags)] = self._flags
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES)
        start.record()
        work()
        end.record()
        if fault := int(torch.cat([rank.window.fault for rank in self.own]).max()):
            raise RuntimeError(self.own[0].window.explain(fault))
        return start.elapsed_time(end) / 1000


class ReadySums(ReadyPeers):
    def __init__(self, target: Target, exchanges: int, rows: int = ALL_REDUCE_ROWS) -> None:
        size = PeerAllReduce.window_bytes(RANKS, rows)
        flag_bytes = size - 2 * rows * RANKS * ROW_BYTES
        super().__init__(
            lambda w: PeerAllReduce(w, target, rows), "add_and_norm", size, flag_bytes, exchanges
        )

    def deliver_parts(self, x: Tensor, norm: Norm) -> None:
        self.deliver(lambda rank: rank.add_and_norm(x.clone(), x.clone(), norm, 1.0, ""))


class ReadyTokens(ReadyPeers):
    def __init__(self, target: Target, exchanges: int, layout: TokenLayout) -> None:
        sizes = layout.window_bytes, window_bytes(*layout.arrays[:-4])
        super().__init__(lambda window: PeerAllToAll(window, target, layout), "send", *sizes, exchanges)

    def deliver_tokens(self, batches: Sequence[tuple[Activations, Routing]], places_per_rank: int) -> None:
        """`batches` has each rank's. The peers answer every token, wherever rank 0 will send it."""

        def exchange(rank: PeerAllToAll) -> None:
            x, routing = batches[rank.window.rank]
            sent = rank.send(x, routing, places_per_rank, len(routing.experts), "")
            _, local = rank.receive(sent)
            local.experts.fill_(-1)[::RANKS, 0] = 0
            local.weights.fill_(0.01)
            results = local.weights.new_empty(
                *local.experts.shape, rank.layout.channels, dtype=torch.bfloat16
            )
            results[::RANKS, 0].normal_()
            rank.reply(sent, results, local)

        self.deliver(exchange)
