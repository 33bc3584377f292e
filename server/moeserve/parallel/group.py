"""A set of ranks, and the collectives that layers use."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce

# Waits for an exchange and gives what arrived. Under NCCL it is the stream that waits, not the host.
AsyncResult = Callable[[], Tensor]


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    transport: dist.ProcessGroup | None = None  # none for a rank alone, or a layout that is only previewed
    through_host: bool = False  # gloo: a GPU's tensors travel by way of the CPU
    ordered: bool = False  # sums run in rank order, so that a row's result does not depend on the batch
    peers: PeerAllReduce | None = None  # serves before `transport`, where it is no slower

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its all-reduce and all-gather."""
        return not self.through_host or self.peers is not None

    def shard(self, total: int, unit: int = 1) -> slice:
        """This rank's part of `total` things, such as heads, that are each `unit` wide."""
        return slice(total * self.rank // self.size * unit, total * (self.rank + 1) // self.size * unit)

    def all_reduce(self, x: Tensor, site: str = "an all-reduce") -> Tensor:
        """The sum over all ranks. `x` may be overwritten. An error names the `site`."""
        if self.transport is None or not x.numel():
            return x
        if self.peers and x.dtype == torch.bfloat16 and self.peers.serves(x):
            return self.peers.all_reduce(x, site)
        # gloo's own sum takes several hops, and rounds after each.
        if self.ordered or self.through_host:
            first, *rest = self.all_gather(x)
            return sum(rest, first.float()).to(x.dtype)
        x = x.contiguous()
        dist.all_reduce(x, group=self.transport)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked in rank order."""
        copies = x.expand(self.size, *x.shape)
        if self.transport is None or not x.numel():
            return copies
        if self.peers and self.peers.serves(x):
            return self.peers.all_gather(x, "an all-gather")
        if self.through_host:
            return self.all_to_all(copies.contiguous())()
        gathered = x.new_empty(self.size * x.numel())
        dist.all_gather_into_tensor(gathered, x.contiguous().view(-1), group=self.transport)
        return gathered.view(copies.shape)

    def all_to_all(
        self, rows: Tensor, sent: list[int] | None = None, due: list[int] | None = None
    ) -> AsyncResult:
        """Start to send rank i the next `sent[i]` rows and to take `due[i]` from it, or equal parts."""
        if self.transport is None:
            return lambda: rows
        outgoing = rows.cpu() if self.through_host else rows
        incoming = outgoing.new_empty(len(rows) if due is None else sum(due), *rows.shape[1:])
        work = dist.all_to_all_single(incoming, outgoing, due, sent, group=self.transport, async_op=True)

        def arrival() -> Tensor:
            work.wait()
            return incoming.to(rows.device)

        return arrival

    def minimum(self, *values: int) -> list[int]:
        """The smallest of each value over a group on the CPU."""
        return self.all_gather(torch.tensor(values)).amin(dim=0).tolist()
