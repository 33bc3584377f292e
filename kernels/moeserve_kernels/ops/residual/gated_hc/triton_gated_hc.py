# mypy: allow-untyped-defs
"""A gated hyper-connection boundary: two skinny GEMMs with all of the elementwise work fused into them.

Few tokens are bound by latency and take two launches: the down projection, split by stream, also updates
and normalises; the up projection also gates and sums. Many are bound by the streams' bytes, and cuBLAS does
the down projection.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad, silu

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHc, GatedHcSpec
from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

FEW_TOKENS = 64
BLOCK = tl.constexpr(16)  # tokens and outputs of a block of the down projection
RANK_STEP = tl.constexpr(64)


class UpTile(NamedTuple):
    block_m: int  # tokens
    block_n: int  # channels of each stream
    warps: int
    stages: int


class TritonGatedHc(TritonKernel[GatedHcSpec], GatedHc):
    few = UpTile(16, 32, 4, 3)
    many = UpTile(128, 64, 8, 2)
    down_warps, down_stages = 8, 3

    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        count, spare = len(spec.gains), -spec.rank % RANK_STEP.value
        gate, write = self.down.split([spec.rank, count])
        self.down = torch.cat((pad(gate, (0, 0, 0, spare)), pad(write, (0, 0, 0, BLOCK.value - count))))
        self.up, self.rank = pad(self.up, (0, spare)), spec.rank + spare

    @classmethod
    def refusal(cls, spec: GatedHcSpec, target: Target) -> str | None:
        if len(spec.gains) not in (2, 4) or spec.gains.shape[1] % 128:
            return "needs 2 or 4 streams of a multiple of 128 channels"
        return super().refusal(spec, target)

    def __call__(
        self, streams: Tensor, update: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, count, channels = streams.shape
        output, logits = update or (None, None)
        sizes = {"STREAMS": count, "CHANNELS": channels}
        merged, following = streams.new_empty(tokens, channels), self.gains.new_empty(tokens, count)
        if tokens <= FEW_TOKENS or self.target.deterministic:
            # Many blocks read each stream, so its new values go elsewhere.
            added = streams if update is None else torch.empty_like(streams)
            low, units = self.gains.new_empty(count, tokens, len(self.down)), torch.empty_like(following)
            grid = len(self.down) // BLOCK.value, count, triton.cdiv(tokens, BLOCK.value)
            splits = math.gcd(self.down_warps, channels // 64)
            launch(
                _project_down, grid, self.target, streams, output, logits, self.gains, self.eps, self.down,
                added, low, units, tokens, **sizes, SPLITS=splits, num_warps=self.down_warps,
                num_stages=self.down_stages,
            )  # fmt: skip
            inputs, tile = (added, units, self.gains, low, low), self.few
        else:
            added, normed = streams, streams.new_empty(tokens, count * channels)
            # Every thread gets channels of its own: two that shared one would race on the stream.
            block = max(triton.next_power_of_2(channels), 256)
            launch(
                _normalize, (tokens * count,), self.target, streams, output, logits, self.gains, self.eps,
                normed, **sizes, BLOCK=block, num_warps=min(max(block // 512, 1), 16),
            )  # fmt: skip
            low = normed @ self.down.T
            inputs, tile = (normed, None, None, low, silu(low)), self.many
        launch(
            _project_up, (channels // tile.block_n, triton.cdiv(tokens, tile.block_m)), self.target, *inputs,
            self.up, merged, following, tokens, **sizes, RANK=self.rank, BLOCK_M=tile.block_m,
            BLOCK_N=tile.block_n, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        return added, merged, following


@triton.jit
def _prefetch_bytes(first, BYTES: tl.constexpr):
    lines = tl.arange(0, 256) * 128
    for base in tl.static_range(0, BYTES, 256 * 128):
        prefetch(first.to(tl.pointer_type(tl.int8)) + tl.minimum(base + lines, BYTES - 1))


@triton.jit(do_not_specialize=["tokens"])
def _project_down(
    streams, values, logits, gains, eps, down, added, low, units, tokens, STREAMS: tl.constexpr,
    CHANNELS: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One stream's share of some outputs. Warps split K, and the norm's factor applies to the sum."""
    stream, outputs = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weights = down + (outputs * STREAMS + stream) * CHANNELS
    if PDL:
        prefetch(weights[:, None] + tl.minimum(tl.arange(0, 64) * 64, CHANNELS - 1)[None, :])
        _prefetch_bytes(gains + stream * CHANNELS, 4 * CHANNELS)
    pdl_wait(PDL)
    token = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
    live, row = (token < tokens)[None, :, None], (token * STREAMS + stream)[None, :, None]
    if values is not None:
        share = 2 * tl.sigmoid(tl.load(logits + row, live, 0.0))
    sums, squares = tl.zeros((SPLITS, BLOCK, BLOCK), tl.float32), tl.zeros((SPLITS, BLOCK, 64), tl.float32)
    for step in range(CHANNELS // (SPLITS * 64)):
        columns = (step * SPLITS + tl.arange(0, SPLITS)[:, None, None]) * 64 + tl.arange(0, 64)[None, None, :]
        x = tl.load(streams + row * CHANNELS + columns, live, 0.0)
        if values is not None:
            update = tl.load(values + token[None, :, None] * CHANNELS + columns, live, 0.0)
            x = (x.to(tl.float32) + share * update.to(tl.float32)).to(tl.bfloat16)
            tl.store(
                added + row * CHANNELS + columns, x, live & (step % tl.num_programs(0) == tl.program_id(0))
            )
        x = x.to(tl.float32)
        squares += x * x
        weight = tl.load(weights[None, :, None] + columns)
        sums = tl.dot(
            (x * tl.load(gains + stream * CHANNELS + columns)).to(tl.bfloat16), weight.trans(0, 2, 1), sums
        )
    unit = tl.rsqrt(tl.sum(tl.sum(squares, axis=2), axis=0) / CHANNELS + eps)
    own = low + (stream * tokens + token[:, None]) * (tl.num_programs(0) * BLOCK) + outputs[None, :]
    tl.store(own, tl.sum(sums, axis=0) * unit[:, None], (token < tokens)[:, None])
    tl.store(units + token * STREAMS + stream, unit, (token < tokens) & (tl.program_id(0) == 0))


@triton.jit
def _normalize(
    streams, values, logits, weight, eps, normed, STREAMS: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token, stream, inside = row // STREAMS, row % STREAMS, columns < CHANNELS
    gain = tl.load(weight + stream * CHANNELS + columns, inside, 0.0)
    pdl_wait(PDL)
    x = tl.load(streams + row * CHANNELS + columns, inside, 0.0)
    if values is not None:
        share = 2 * tl.sigmoid(tl.load(logits + token * STREAMS + stream).to(tl.float32))
        update = tl.load(values + token * CHANNELS + columns, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + share * update).to(tl.bfloat16)
        tl.store(streams + row * CHANNELS + columns, x, inside)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / CHANNELS + eps) * gain
    tl.store(normed + row * CHANNELS + columns, x.to(tl.bfloat16), inside)


@triton.jit
def _low(low, token, tokens, columns, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    total = tl.load(low + token * WIDTH + columns, token < tokens, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(low + (part * tokens + token) * WIDTH + columns, token < tokens, 0.0)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _project_up(
    streams, units, gains, low, activated, up, merged, following, tokens, STREAMS: tl.constexpr,
    CHANNELS: tl.constexpr, RANK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With `units`, the streams are not yet normalised and `low` is in parts, one for each stream."""
    PARTS: tl.constexpr = 1 if units is None else STREAMS
    first = tl.program_id(0) * BLOCK_N
    if PDL and units is not None:
        for i in tl.static_range(STREAMS):
            _prefetch_bytes(up + (i * CHANNELS + first) * RANK, 2 * BLOCK_N * RANK)
    pdl_wait(PDL)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    channels, live = first + tl.arange(0, BLOCK_N), token < tokens
    gates = ()  # type: tuple
    for _ in tl.static_range(STREAMS):
        gates += (tl.zeros((BLOCK_M, BLOCK_N), tl.float32),)
    for base in tl.range(0, RANK, RANK_STEP):
        ranks = base + tl.arange(0, RANK_STEP)[None, :]
        x = _low(activated, token, tokens, ranks, PARTS, RANK + BLOCK)
        if units is not None:
            x = (x * tl.sigmoid(x)).to(tl.bfloat16)
        advanced = ()  # type: tuple
        for i in tl.static_range(STREAMS):
            advanced += (
                tl.dot(x, tl.load(up + (i * CHANNELS + channels[:, None]) * RANK + ranks).T, gates[i]),
            )
        gates = advanced
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for i in tl.static_range(STREAMS):
        normed = tl.load(streams + (token * STREAMS + i) * CHANNELS + channels[None, :], live, 0.0).to(
            tl.float32
        )
        if units is not None:
            normed *= tl.load(units + token * STREAMS + i, live, 0.0)
            normed *= tl.load(gains + i * CHANNELS + channels)[None, :]
        total += normed * tl.sigmoid(gates[i])
    tl.store(merged + token * CHANNELS + channels[None, :], total.to(tl.bfloat16), live)
    if tl.program_id(0) == 0:
        stream = tl.arange(0, STREAMS)[None, :]
        logits = _low(low, token, tokens, RANK + stream, PARTS, RANK + BLOCK)
        tl.store(following + token * STREAMS + stream, logits.to(tl.float32), live)
