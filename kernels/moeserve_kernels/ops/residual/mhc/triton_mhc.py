# mypy: allow-untyped-defs
"""An mHC boundary in Triton, for 4 streams: three launches, which latency bounds at few tokens.

One updates a strip of channels and multiplies it by the mix's weights, as a split-K GEMM. One runs Sinkhorn
and collapses each token's streams. The norm follows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec, bfloat16_halves
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

STREAMS = tl.constexpr(4)
LOGITS = tl.constexpr(24)
PADDED = tl.constexpr(32)  # the logits, then the sum of squares, then nothing
TOKENS = tl.constexpr(16)
STRIP = tl.constexpr(128)


class TritonMhc(TritonKernel[MhcSpec], Mhc):
    def __init__(self, spec: MhcSpec, target: Target) -> None:
        self.target, self.channels, self.rounds = target, spec.channels, spec.rounds
        self._finishing = spec.scale, spec.bias, spec.norm.eps, spec.eps
        self._halves, self._lagging = bfloat16_halves(spec.weight), spec.lagging
        self._norm = TritonNorm(spec.norm, target)

    @classmethod
    def refusal(cls, spec: MhcSpec, target: Target) -> str | None:
        if spec.streams != STREAMS or spec.channels % STRIP.value:
            return f"needs {STREAMS.value} streams of whole strips of {STRIP.value}"
        return super().refusal(spec, target)

    def __call__(self, streams: Tensor, output: Tensor | None, earlier: Tensor) -> tuple[Activations, Tensor]:
        reading = earlier if self._lagging else None
        tokens, strips = len(streams), self.channels // STRIP.value
        parts = streams.new_empty(tokens, strips, PADDED.value, dtype=torch.float32)
        mix = parts.new_empty(tokens, 2 + STREAMS.value, STREAMS.value)
        merged = streams.new_empty(tokens, self.channels)
        self._advance(streams, output, earlier, parts)
        launch(
            _finish, (tokens,), self.target, parts, *self._finishing, streams, reading, mix, merged,
            CHANNELS=self.channels, STRIPS=triton.next_power_of_2(strips), ROUNDS=self.rounds, num_warps=4,
        )  # fmt: skip
        return self._norm(merged), mix

    def add(self, streams: Tensor, output: Tensor, mix: Tensor) -> None:
        self._advance(streams, output, mix, None)

    def _advance(self, streams: Tensor, output: Tensor | None, mix: Tensor, parts: Tensor | None) -> None:
        grid = self.channels // STRIP.value, triton.cdiv(len(streams), TOKENS.value)
        output = None if output is None else output.contiguous()
        launch(
            _advance,
            grid,
            self.target,
            streams,
            output,
            mix,
            self._halves,
            parts,
            len(streams),
            self.channels,
        )


@triton.jit(do_not_specialize=["tokens"])
def _advance(streams, output, mix, halves, parts, tokens, CHANNELS: tl.constexpr, PDL: tl.constexpr):
    pdl_wait(PDL)
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
    columns, logit = tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :], tl.arange(0, PADDED)
    live, own = token < tokens, streams + token * (STREAMS * CHANNELS) + columns
    if output is not None:
        old = ()  # type: tuple
        for i in tl.static_range(STREAMS):
            old += (tl.load(own + i * CHANNELS, live, 0.0).to(tl.float32),)
        written = tl.load(output + token * CHANNELS + columns, live, 0.0).to(tl.float32)
        for j in tl.static_range(STREAMS):
            weights = mix + token * LOGITS + j
            total = tl.load(weights + STREAMS, live, 0.0) * written
            for i in tl.static_range(STREAMS):
                total += tl.load(weights + (2 + i) * STREAMS, live, 0.0) * old[i]
            tl.store(own + j * CHANNELS, total.to(tl.bfloat16), live)
        tl.debug_barrier()
    if parts is not None:
        # Reading the streams back is cheaper than making them in the layout that a GEMM needs.
        sums, squares = tl.zeros((TOKENS, PADDED), tl.float32), tl.zeros((TOKENS, STRIP), tl.float32)
        for k in tl.range(STREAMS, num_stages=1):
            stream = tl.load(own + k * CHANNELS, live, 0.0)
            squares += stream.to(tl.float32) * stream.to(tl.float32)
            for half in tl.static_range(2):
                rows = ((half * LOGITS + logit[:, None]) * STREAMS + k) * CHANNELS
                sums = tl.dot(stream, tl.load(halves + rows + columns, logit[:, None] < LOGITS, 0.0).T, sums)
        sums = tl.where(logit[None, :] == LOGITS, tl.sum(squares, axis=1)[:, None], sums)
        tl.store(
            parts + (token * tl.num_programs(0) + tl.program_id(0)) * PADDED + logit[None, :], sums, live
        )


@triton.jit
def _logits(own_parts, index, unit, scale, bias, CHANNELS: tl.constexpr, STRIPS: tl.constexpr):
    strip = tl.arange(0, STRIPS)[:, None]
    sums = tl.sum(
        tl.load(own_parts + strip * PADDED + index[None, :], strip < CHANNELS // STRIP, 0.0), axis=0
    )
    return sums * unit * tl.load(scale + index) + tl.load(bias + index)


@triton.jit
def _finish(
    parts, scale, bias, norm_eps, eps, streams, reading, mix, merged, CHANNELS: tl.constexpr,
    STRIPS: tl.constexpr, ROUNDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    own_parts, strip = parts + token * (CHANNELS // STRIP * PADDED), tl.arange(0, STRIPS)
    squares = tl.sum(tl.load(own_parts + strip * PADDED + LOGITS, strip < CHANNELS // STRIP, 0.0))
    unit = tl.rsqrt(squares / (STREAMS * CHANNELS) + norm_eps)
    stream, pair = tl.arange(0, STREAMS), tl.arange(0, STREAMS * STREAMS) + 2 * STREAMS
    read = tl.sigmoid(_logits(own_parts, stream, unit, scale, bias, CHANNELS, STRIPS)) + eps
    write = 2 * tl.sigmoid(_logits(own_parts, stream + STREAMS, unit, scale, bias, CHANNELS, STRIPS))
    carry = _logits(own_parts, pair, unit, scale, bias, CHANNELS, STRIPS).reshape(STREAMS, STREAMS)
    carry = tl.exp(carry - tl.max(carry, axis=1)[:, None])
    carry = carry / tl.sum(carry, axis=1)[:, None] + eps
    carry /= tl.sum(carry, axis=0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        carry /= tl.sum(carry, axis=1)[:, None] + eps
        carry /= tl.sum(carry, axis=0)[None, :] + eps
    own_mix = mix + token * LOGITS
    tl.store(own_mix + stream, read)
    tl.store(own_mix + STREAMS + stream, write)
    tl.store(own_mix + pair, carry.reshape(STREAMS * STREAMS))
    if reading is not None:
        read = tl.load(reading + token * LOGITS + stream)
    for base in tl.static_range(0, CHANNELS, 1024):
        columns = base + tl.arange(0, 1024)
        rows = streams + (token * STREAMS + stream[:, None]) * CHANNELS
        x = tl.load(rows + columns[None, :], columns[None, :] < CHANNELS, 0.0).to(tl.float32)
        total = tl.sum(x * read[:, None], axis=0)
        tl.store(merged + token * CHANNELS + columns, total.to(tl.bfloat16), columns < CHANNELS)
