# mypy: allow-untyped-defs
"""Packs [tokens, hidden_size] rows for an all-to-all, unpacks them, and combines the replies.

Each is one pass, bound by the rows' bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.ops.moe.dispatch.reference import Packed, Permute, PermuteSpec
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

NUMBERED_TOKENS = 1024
SUMMED_CHANNELS = 1024


@triton.jit
def _copy_words(source, destination, WORDS: tl.constexpr):
    word = tl.arange(0, triton.next_power_of_2(WORDS))
    bits = tl.load(source + word, word < WORDS).to(destination.dtype.element_ty, bitcast=True)
    tl.store(destination + word, bits, word < WORDS)


@triton.jit(do_not_specialize=["places", "tokens"])
def _number(
    places, tokens, turns, counts, RANKS: tl.constexpr, PLACES: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A block for each rank gives that rank's tokens their turns."""
    pdl_wait(PDL)
    rank = tl.program_id(0)
    nth = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    taken = 0
    for start in range(0, tokens, BLOCK):
        token = start + tl.arange(0, BLOCK)
        exists = (token < tokens)[:, None] & (nth < TOP_K)
        local = tl.load(places + token[:, None] * TOP_K + nth, exists, -1) - rank * PLACES
        wanted = tl.max(((local >= 0) & (local < PLACES)).to(tl.int32), axis=1)
        tl.store(turns + token * RANKS + rank, taken + tl.cumsum(wanted) - 1, token < tokens)
        taken += tl.sum(wanted)
    tl.store(counts + rank, taken)


@triton.jit(do_not_specialize=["scales", "places", "weights", "tokens", "capacity"])
def _pack(
    values, scales, places, weights, tokens, capacity, turns, counts, packets, slots, RANKS: tl.constexpr,
    PLACES: tl.constexpr, TOP_K: tl.constexpr, VALUES: tl.constexpr, SCALES: tl.constexpr,
    WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A block for each token and rank. A token's blocks are neighbours, so its row is fetched once."""
    pdl_wait(PDL)
    token, rank = tl.program_id(0) // RANKS, tl.program_id(0) % RANKS
    nth = tl.arange(0, triton.next_power_of_2(TOP_K))
    exists = (token < tokens) & (nth < TOP_K)
    local = tl.load(places + token * TOP_K + nth, exists, -1) - rank * PLACES
    weight = tl.load(weights + token * TOP_K + nth, exists, 0.0)
    if counts is None:
        slot = rank * capacity + token
    else:
        earlier = tl.arange(0, triton.next_power_of_2(RANKS))
        slot = tl.sum(tl.load(counts + earlier, earlier < rank, 0)) + tl.load(turns + tl.program_id(0))
    local = tl.where((local >= 0) & (local < PLACES), local, -1)
    wanted = tl.max(local) >= 0
    tl.store(slots + tl.program_id(0), tl.where(wanted, slot, -1), token < tokens)
    packet = packets + slot.to(tl.int64) * WORDS
    has_packet = nth < TOP_K
    if counts is not None:
        has_packet &= wanted
    tl.store(packet + VALUES + SCALES + nth, local, has_packet)
    tl.store(packet + VALUES + SCALES + TOP_K + nth, weight.to(tl.int32, bitcast=True), has_packet)
    if wanted:
        _copy_words(values + token.to(tl.int64) * VALUES, packet, VALUES)
        if scales is not None:
            _copy_words(scales + token * SCALES, packet + VALUES, SCALES)


@triton.jit
def _unpack(
    packets, values, scales, experts, weights, TOP_K: tl.constexpr, VALUES: tl.constexpr,
    SCALES: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    packet = packets + row * WORDS
    nth = tl.arange(0, triton.next_power_of_2(TOP_K))
    local = tl.load(packet + VALUES + SCALES + nth, nth < TOP_K, -1)
    weight = tl.load(packet + VALUES + SCALES + TOP_K + nth, nth < TOP_K).to(tl.float32, bitcast=True)
    tl.store(experts + row * TOP_K + nth, local, nth < TOP_K)
    tl.store(weights + row * TOP_K + nth, tl.where(local >= 0, weight, 0.0), nth < TOP_K)
    if tl.max(local) >= 0:
        _copy_words(packet, values + row * VALUES, VALUES)
        if scales is not None:
            _copy_words(packet + VALUES, scales + row * SCALES, SCALES)


@triton.jit
def _sum_returned(
    returned, slots, shared, output, RANKS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < CHANNELS
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(RANKS):
        slot = tl.load(slots + token * RANKS + rank).to(tl.int64)
        total += tl.load(returned + slot * CHANNELS + channel, exists & (slot >= 0), 0.0).to(tl.float32)
    if shared is not None:
        total += tl.load(shared + token * CHANNELS + channel, exists).to(tl.float32)
    tl.store(output + token * CHANNELS + channel, total, exists)


class TritonPermute(TritonKernel[PermuteSpec], Permute):
    @classmethod
    def refusal(cls, spec: PermuteSpec, target: Target) -> str | None:
        return "needs a multiple of 16 channels" if spec.channels % 16 else super().refusal(spec, target)

    def pack(self, rows: Activations, routing: Routing, capacity: int | None = None) -> Packed:
        spec, tokens = self.spec, len(routing.experts)
        places, shape = routing.experts.contiguous(), (spec.ranks, spec.places_per_rank, spec.top_k)
        slots, turns, counts = places.new_empty(tokens, spec.ranks), None, None
        if capacity is None:
            turns, counts = torch.empty_like(slots), places.new_empty(spec.ranks)
            launch(
                _number, (spec.ranks,), self.target, places, tokens, turns, counts, *shape, NUMBERED_TOKENS,
                num_warps=8,
            )  # fmt: skip
        most = tokens * min(spec.ranks, spec.top_k) if capacity is None else capacity * spec.ranks
        packets = places.new_empty(most, self.layout.total)
        launch(
            _pack, ((capacity or tokens) * spec.ranks,), self.target,
            *_words(to_format(rows, spec.format, self.target)), places, routing.weights.contiguous(), tokens,
            capacity or 0, turns, counts, packets, slots, *shape, *self.layout,
        )  # fmt: skip
        return Packed(packets, slots, counts)

    def unpack(self, packets: Tensor) -> tuple[Activations, Routing]:
        spec, count = self.spec, len(packets)
        rows = ActivationBuffer((count, spec.channels), packets.device, spec.format, keep_plain=False).rows
        experts = packets.new_empty(count, spec.top_k)
        routing = Routing(experts, torch.empty_like(experts, dtype=torch.float32))
        launch(_unpack, (count,), self.target, packets, *_words(rows), *routing, spec.top_k, *self.layout)
        return rows, routing

    def combine(self, returned: Tensor, slots: Tensor, shared: Tensor | None = None) -> Tensor:
        (tokens, ranks), channels = slots.shape, self.spec.channels
        output = returned.new_empty(tokens, channels)
        launch(
            _sum_returned, (tokens, triton.cdiv(channels, SUMMED_CHANNELS)), self.target,
            returned, slots, shared, output, ranks, channels, SUMMED_CHANNELS,
        )  # fmt: skip
        return output


def _words(rows: Activations) -> tuple[Tensor, Tensor | None]:
    """The rows' bytes as int32, and their scales."""
    if isinstance(rows, Tensor):
        return rows.contiguous().view(torch.int32), None
    return rows.values.view(torch.int32), rows.scales
