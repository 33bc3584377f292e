"""Launches the two halves of dispatch and of combine. Nothing is read on the host."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8, Activations, Fp8Activations, Fp8Format
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.window import Window, window_bytes
from moeserve_kernels.runtime.cuda.launch import CudaKernel

WARPS = {"dispatch_send": 1, "dispatch_receive": 4, "combine_send": 4, "combine_receive": 4}  # in a CTA
REPLY_CHUNKS = 4
# combine_send gives each warp more slots, rather than start more warps than this on each SM.
WARPS_ON_AN_SM = 64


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
    def arrays(self) -> list[int]:
        """The bytes of each array in `TokenWindow`. The last three hold scales, values and replies."""
        bookkeeping = 4, 2 * 8, 8 * self.segments, 8 * self.top_k
        each_slot = *bookkeeping, 4 * max(self.scales, 1), self.value_bytes, 2 * self.channels
        return [4 * self.rows, *(self.ranks * self.rows * size for size in each_slot)]

    @property
    def window_bytes(self) -> int:
        return window_bytes(*self.arrays)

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
        sizes, slots = layout.arrays, layout.ranks * layout.rows
        scales, values = (window.memory[window_bytes(*sizes[:i]) :][: sizes[i]] for i in (-3, -2))
        self._scales = scales.view(torch.float32).view(slots, -1)
        self._values = values.view(FP8 if layout.format else torch.bfloat16).view(slots, -1)

    def send(self, x: Activations, routing: Routing, places_per_rank: int, capacity: int, site: str) -> Sent:
        """`routing` holds places. `capacity` is the same on every rank, and none has more tokens."""
        places = routing.experts.contiguous()
        assert len(places) <= capacity <= self.layout.rows
        sent = Sent(self.window.site(site), capacity, places, places_per_rank)
        self._launch(
            "dispatch_send", capacity, sent, places_per_rank,
            *_parts(to_format(x, self.layout.format, self._target)), places, routing.weights.contiguous(),
            len(places),
        )  # fmt: skip
        return sent

    def receive(self, sent: Sent) -> tuple[Activations, Routing]:
        """`capacity` rows from each rank, for the local experts. A row that names none is undefined.

        The rows lie in the window, and last until `reply`.
        """
        format, slots = self.layout.format, self.layout.ranks * sent.capacity
        experts = sent.places.new_empty(slots, self.layout.top_k)
        routing = Routing(experts, torch.empty_like(experts, dtype=torch.float32))
        self._launch("dispatch_receive", slots, sent, sent.places_per_rank, *routing)
        values = self._values[:slots]
        return Fp8Activations(values, self._scales[:slots], format) if format else values, routing

    def reply(self, sent: Sent, results: Tensor, received: Routing) -> None:
        """Sends each token the weighted sum of its `results`, as `Experts.unweighted` gives them."""
        slots, segments = len(results), self.layout.segments
        assert results.shape == (*received.experts.shape, self.layout.channels)
        batch = min(-(-slots * segments // (WARPS_ON_AN_SM * self._target.num_sms)), 32)
        self._launch(
            "combine_send", -(-slots // batch) * segments, sent, results.contiguous(), *received, batch
        )

    def combine(self, sent: Sent, output: Tensor, shared: Tensor | None = None) -> Tensor:
        """Fills `output` with each token's sum over its replies, in rank order, plus `shared`.

        That must have been computed before `reply` was called.
        """
        tokens = len(sent.places)
        assert all(y is None or (y.is_contiguous() and len(y) == tokens) for y in (output, shared))
        self._launch(
            "combine_receive", tokens * self.layout.segments, sent, sent.places_per_rank, sent.places, tokens,
            shared, output,
        )  # fmt: skip
        return output

    def _launch(self, name: str, warps: int, sent: Sent, *arguments: Tensor | int | None) -> None:
        grid = -(-warps // WARPS[name]), 1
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
        THREADS=32 * WARPS[name],
        SHARED_BYTES=0,
    )
