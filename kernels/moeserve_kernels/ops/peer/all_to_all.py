"""Launches the two halves of dispatch and of combine. Nothing is read on the host."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, Fp8Format
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.window import Window, window_bytes
from moeserve_kernels.runtime.cuda.launch import CudaKernel

WARPS = 4
REPLY_CHUNKS = 4


@dataclass(frozen=True)
class TokenLayout:
    """What fixes a window's layout. Layers that agree in it share one."""

    ranks: int
    rows: int  # the most tokens that a rank sends at once
    top_k: int
    channels: int
    format: Fp8Format | None

    @property
    def value_bytes(self) -> int:
        return self.channels * (1 if self.format else 2)

    @property
    def scales(self) -> int:
        return -(-self.channels // self.format.group) if self.format else 0

    @property
    def segments(self) -> int:
        """The packets of one reply."""
        return -(-self.channels // (8 * 32 * REPLY_CHUNKS))

    @property
    def window_bytes(self) -> int:
        packet = -(-(self.value_bytes + 4 * (self.scales + 2 * self.top_k)) // 128) * 128
        each_slot = 4, 2 * 8, 8 * self.segments, packet, 2 * self.channels
        return window_bytes(*(self.ranks * self.rows * size for size in each_slot))

    @property
    def refusal(self) -> str | None:
        if self.channels % 16:
            return "needs a multiple of 16 channels"
        return "needs a top-k of 32 at most" if self.top_k > 32 else None


class Sent(NamedTuple):
    """An exchange that is under way."""

    site: int
    capacity: int
    places: Tensor
    places_per_rank: int


class PeerAllToAll:
    """Every rank calls the four methods in turn, even if it has no tokens."""

    def __init__(self, window: Window, target: Target, layout: TokenLayout) -> None:
        self.window, self.layout, self._target = window, layout, target

    def send(self, x: Activations, routing: Routing, places_per_rank: int, capacity: int, site: str) -> Sent:
        """`routing` holds places. `capacity` is the same on every rank, and none has more tokens."""
        places = routing.experts.contiguous()
        assert len(places) <= capacity <= self.layout.rows
        sent = Sent(self.window.site(site), capacity, places, places_per_rank)
        self._launch(
            "dispatch_send", self.layout.ranks * capacity, sent,
            *_parts(to_format(x, self.layout.format, self._target)), places, routing.weights.contiguous(),
            len(places), places_per_rank,
        )  # fmt: skip
        return sent

    def receive(self, sent: Sent) -> tuple[Activations, Routing]:
        """`capacity` rows from each rank, for the local experts. A row that names none is undefined."""
        layout, count = self.layout, self.layout.ranks * sent.capacity
        rows = ActivationBuffer((count, layout.channels), sent.places.device, layout.format, False).rows
        experts = sent.places.new_empty(count, layout.top_k)
        routing = Routing(experts, torch.empty_like(experts, dtype=torch.float32))
        self._launch("dispatch_receive", count, sent, *_parts(rows), *routing)
        return rows, routing

    def reply(self, sent: Sent, results: Tensor, received: Routing) -> None:
        warps = len(results) * self.layout.segments
        self._launch("combine_send", warps, sent, results.contiguous(), received.experts)

    def combine(self, sent: Sent, shared: Tensor | None = None) -> Tensor:
        """Each token's sum over its replies, in rank order, plus `shared`."""
        tokens = len(sent.places)
        output = sent.places.new_empty(tokens, self.layout.channels, dtype=torch.bfloat16)
        self._launch(
            "combine_receive", tokens * self.layout.segments, sent, sent.places, tokens, sent.places_per_rank,
            None if shared is None else shared.contiguous(), output,
        )  # fmt: skip
        return output

    def _launch(self, name: str, warps: int, sent: Sent, *arguments: Tensor | int | None) -> None:
        grid = -(-warps // WARPS), 1
        _kernel(name, self.layout)(grid, self.window.table, sent.site, sent.capacity, *arguments)


def _parts(rows: Activations) -> tuple[Tensor, Tensor | None]:
    if isinstance(rows, Tensor):
        return rows.contiguous(), None
    return rows.values.contiguous(), rows.scales.contiguous()


@cache
def _kernel(name: str, layout: TokenLayout) -> CudaKernel:
    return CudaKernel(
        f"ops/peer/{name}.cu",
        RANKS=layout.ranks,
        ROWS=layout.rows,
        TOP_K=layout.top_k,
        VALUES=layout.value_bytes // 16,
        SCALES=layout.scales,
        CHANNELS=layout.channels,
        REPLY_CHUNKS=REPLY_CHUNKS,
        WINDOW_BYTES=layout.window_bytes,
        THREADS=32 * WARPS,
        SHARED_BYTES=0,
    )
