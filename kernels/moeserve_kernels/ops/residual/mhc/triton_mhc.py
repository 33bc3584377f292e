# mypy: allow-untyped-defs
"""An mHC boundary in two launches, for 4 streams.

The first updates a strip of channels and multiplies it by the mix's weights: a split-K GEMM with 24 outputs.
The second collapses, normalises and quantises each token, while other blocks run Sinkhorn, which only the
next boundary needs. Few tokens are bound by latency, and many by the streams' bytes.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec
from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

STREAMS = tl.constexpr(4)
LOGITS = tl.constexpr(24)
PADDED = tl.constexpr(32)  # the logits, then the sum of squares, then nothing
ROW_TILE = 1024
FEW_TOKENS = 128


class MhcTile(NamedTuple):
    block_m: int  # tokens
    block_k: int  # channels of each stream
    steps: int  # of `block_k`, in one split
    warps: int
    mixed_tokens: int  # in a block that runs Sinkhorn


class TritonMhc(TritonKernel[MhcSpec], Mhc):
    few = MhcTile(16, 64, 1, 4, 1)
    many = MhcTile(32, 64, 8, 8, 16)

    def __init__(self, spec: MhcSpec, target: Target) -> None:
        self.target, self.channels, self.rounds, self.lagging = (
            target,
            spec.channels,
            spec.rounds,
            spec.lagging,
        )
        self.output_format = spec.norm.output_format if target.quantize_activations else None
        self._finishing = spec.scale, spec.bias, spec.norm.weight, spec.norm.eps, spec.eps
        # The streams are exact in bfloat16, so two such halves of the weight give a result near float32's.
        rounded = spec.weight.bfloat16()
        self._halves = torch.stack((rounded, (spec.weight - rounded).bfloat16()))

    @classmethod
    def refusal(cls, spec: MhcSpec, target: Target) -> str | None:
        if spec.streams != STREAMS or spec.channels % 128:
            return f"needs {STREAMS.value} streams of a multiple of 128 channels"
        return super().refusal(spec, target)

    def __call__(self, streams: Tensor, output: Tensor | None, earlier: Tensor) -> tuple[Activations, Tensor]:
        tokens, tile = len(streams), self._tile(len(streams))
        splits = self.channels // (tile.block_k * tile.steps)
        parts = earlier.new_empty(tokens, splits, PADDED.value)
        merged = streams.new_empty(tokens, self.channels) if self.lagging else None
        self._update(streams, output, earlier, parts, merged)
        mix = torch.empty_like(earlier)
        normed = ActivationBuffer((tokens, self.channels), streams.device, self.output_format)
        mixers = triton.cdiv(tokens, tile.mixed_tokens)
        launch(
            _finish, (mixers + tokens,), self.target, parts, *self._finishing, streams, merged, mix,
            normed.tensors, tokens, CHANNELS=self.channels, SPLITS=splits, TOKENS=tile.mixed_tokens,
            ROUNDS=self.rounds, TILE=ROW_TILE, PADDED_SPLITS=triton.next_power_of_2(splits),
            **normed.constants,
        )  # fmt: skip
        return normed.rows, mix

    def add(self, streams: Tensor, output: Tensor, mix: Tensor) -> None:
        self._update(streams, output, mix, None, None)

    def _tile(self, tokens: int) -> MhcTile:
        tile = self.few if tokens <= FEW_TOKENS or self.target.deterministic else self.many
        return tile._replace(steps=math.gcd(tile.steps, self.channels // tile.block_k))

    def _update(
        self, streams: Tensor, output: Tensor | None, mix: Tensor, parts: Tensor | None, merged: Tensor | None
    ) -> None:
        tile = self._tile(len(streams))
        grid = self.channels // (tile.block_k * tile.steps), triton.cdiv(len(streams), tile.block_m)
        launch(
            _update, grid, self.target, streams, None if output is None else output.contiguous(), mix,
            self._halves, parts, merged, len(streams), CHANNELS=self.channels, BLOCK_M=tile.block_m,
            BLOCK_K=tile.block_k, STEPS=tile.steps, num_warps=tile.warps, num_stages=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _update(
    streams, output, mix, halves, parts, merged, tokens, CHANNELS: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr, STEPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first, logit = tl.program_id(0) * (STEPS * BLOCK_K), tl.arange(0, PADDED)
    if PDL and STEPS == 1 and parts is not None:
        prefetch(halves + tl.minimum(tl.arange(0, 256), 2 * LOGITS * STREAMS - 1) * CHANNELS + first)
    pdl_wait(PDL)
    token = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    live, own_mix = token < tokens, mix + token * LOGITS
    sums, squares = tl.zeros((BLOCK_M, PADDED), tl.float32), tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for step in range(STEPS):
        columns = first + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        own = streams + token * (STREAMS * CHANNELS) + columns
        old, weights = (), ()  # type: tuple, tuple
        for i in tl.static_range(STREAMS):
            old += (tl.load(own + i * CHANNELS, live, 0.0),)
        if output is not None:
            written = tl.load(output + token * CHANNELS + columns, live, 0.0).to(tl.float32)
        shares = ()  # type: tuple
        for i in tl.static_range(LOGITS):
            shares += (tl.load(own_mix + i, live, 0.0),)
        if parts is not None:
            for i in tl.static_range(2 * STREAMS):
                rows = ((i % 2 * LOGITS + logit[:, None]) * STREAMS + i // 2) * CHANNELS
                weights += (tl.load(halves + rows + columns, logit[:, None] < LOGITS, 0.0),)
        collapsed = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for j in tl.static_range(STREAMS):
            stream = old[j]
            if output is not None:
                total = shares[STREAMS + j] * written
                for i in tl.static_range(STREAMS):
                    total += shares[(2 + i) * STREAMS + j] * old[i].to(tl.float32)
                stream = total.to(tl.bfloat16)
                tl.store(own + j * CHANNELS, stream, live)
            if parts is not None:
                squares += stream.to(tl.float32) * stream.to(tl.float32)
                collapsed += shares[j] * stream.to(tl.float32)
                sums = tl.dot(stream, weights[2 * j + 1].T, tl.dot(stream, weights[2 * j].T, sums))
        if merged is not None:
            tl.store(merged + token * CHANNELS + columns, collapsed.to(tl.bfloat16), live)
    if parts is not None:
        sums = tl.where(logit[None, :] == LOGITS, tl.sum(squares, axis=1)[:, None], sums)
        tl.store(
            parts + (token * tl.num_programs(0) + tl.program_id(0)) * PADDED + logit[None, :], sums, live
        )


@triton.jit
def _logits(parts, token, live, index, scale, bias, eps, CHANNELS: tl.constexpr, SPLITS: tl.constexpr, split):
    """[tokens, indices], summed over the splits. `token` and `live` are [tokens, 1]."""
    own, inside = parts + (token * SPLITS + split[None, :]) * PADDED, live & (split < SPLITS)[None, :]
    sums = tl.sum(tl.load(own[:, :, None] + index[None, None, :], inside[:, :, None], 0.0), axis=1)
    unit = tl.rsqrt(tl.sum(tl.load(own + LOGITS, inside, 0.0), axis=1) / (STREAMS * CHANNELS) + eps)
    return sums * unit[:, None] * tl.load(scale + index)[None, :] + tl.load(bias + index)[None, :]


@triton.jit
def _sinkhorn(logits, eps, ROUNDS: tl.constexpr):
    """[tokens, 16] both ways. Each entry gets a tensor of its own, so that no sum crosses threads."""
    TOKENS: tl.constexpr = logits.shape[0]
    exponents = logits.reshape(TOKENS, STREAMS, STREAMS)
    exponents = tl.exp(exponents - tl.max(exponents, axis=2, keep_dims=True))
    start = (exponents / tl.sum(exponents, axis=2, keep_dims=True) + eps).reshape(TOKENS, STREAMS * STREAMS)
    index = tl.arange(0, STREAMS * STREAMS)[None, :]
    carry = ()  # type: tuple
    for i in tl.static_range(STREAMS * STREAMS):
        carry += (tl.sum(tl.where(index == i, start, 0.0), axis=1),)
    carry = _balanced(carry, eps, STREAMS, 1)
    for _ in range(ROUNDS - 1):
        carry = _balanced(_balanced(carry, eps, 1, STREAMS), eps, STREAMS, 1)
    for i in tl.static_range(STREAMS * STREAMS):
        start = tl.where(index == i, carry[i][:, None], start)
    return start


@triton.jit
def _balanced(carry, eps, ALONG: tl.constexpr, ACROSS: tl.constexpr):
    """Divide each row or column by its sum. Its entries are ALONG apart."""
    factors, balanced = (), ()  # type: tuple, tuple
    for line in tl.static_range(STREAMS):
        near = carry[line * ACROSS] + carry[line * ACROSS + ALONG]
        factors += (1 / (near + (carry[line * ACROSS + 2 * ALONG] + carry[line * ACROSS + 3 * ALONG]) + eps),)
    for i in tl.static_range(STREAMS * STREAMS):
        balanced += (carry[i] * factors[i // ACROSS % STREAMS],)
    return balanced


@triton.jit(do_not_specialize=["tokens"])
def _finish(
    parts, scale, bias, gains, norm_eps, eps, streams, merged, mix, normed, tokens, CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr, TOKENS: tl.constexpr, ROUNDS: tl.constexpr, TILE: tl.constexpr,
    PADDED_SPLITS: tl.constexpr, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    mixers, split = tl.cdiv(tokens, TOKENS), tl.arange(0, PADDED_SPLITS)
    if PDL:
        prefetch(gains + tl.minimum(tl.arange(0, 256) * 32, CHANNELS - 1))
        prefetch(tl.where(tl.arange(0, 2) == 0, scale, bias))
    pdl_wait(PDL)
    if tl.program_id(0) < mixers:
        some = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        gate, pair = tl.arange(0, 2 * STREAMS), tl.arange(0, STREAMS * STREAMS) + 2 * STREAMS
        gates = _logits(parts, some, some < tokens, gate, scale, bias, norm_eps, CHANNELS, SPLITS, split)
        pairs = _logits(parts, some, some < tokens, pair, scale, bias, norm_eps, CHANNELS, SPLITS, split)
        gates = tl.where(gate[None, :] < STREAMS, tl.sigmoid(gates) + eps, 2 * tl.sigmoid(gates))
        tl.store(mix + some * LOGITS + gate[None, :], gates, some < tokens)
        tl.store(mix + some * LOGITS + pair[None, :], _sinkhorn(pairs, eps, ROUNDS), some < tokens)
    else:
        token, stream = (tl.program_id(0) - mixers).to(tl.int64) + tl.arange(0, 1), tl.arange(0, STREAMS)
        row, columns = token[:, None], tl.arange(0, TILE)[None, :]
        tiles, loaded = (), ()  # type: tuple, tuple
        if merged is None:
            for base in tl.static_range(0, CHANNELS, TILE):
                for i in tl.static_range(STREAMS):
                    where = streams + (row * STREAMS + i) * CHANNELS + base + columns
                    loaded += (tl.load(where, base + columns < CHANNELS, 0.0),)
            logits = _logits(parts, row, row >= 0, stream, scale, bias, norm_eps, CHANNELS, SPLITS, split)
            read = ()  # type: tuple
            for i in tl.static_range(STREAMS):
                read += (tl.sum(tl.where(stream[None, :] == i, tl.sigmoid(logits) + eps, 0.0)),)
        squares = tl.zeros((1, TILE), tl.float32)
        for base in tl.static_range(0, CHANNELS, TILE):
            if merged is None:
                x = tl.zeros((1, TILE), tl.float32)
                for i in tl.static_range(STREAMS):
                    x += read[i] * loaded[base // TILE * STREAMS + i].to(tl.float32)
                x = x.to(tl.bfloat16).to(tl.float32)
            else:
                x = tl.load(merged + row * CHANNELS + base + columns, base + columns < CHANNELS, 0.0)
                x = x.to(tl.float32)
            squares += x * x
            tiles += (x,)
        unit = tl.rsqrt(tl.sum(squares) / CHANNELS + norm_eps)
        for base in tl.static_range(0, CHANNELS, TILE):
            gain = tl.load(gains + base + columns, base + columns < CHANNELS, 0.0)
            x = tiles[base // TILE] * unit * gain
            store_rows(x, normed, token, token >= 0, base, CHANNELS, GROUP, POWER_OF_TWO)
