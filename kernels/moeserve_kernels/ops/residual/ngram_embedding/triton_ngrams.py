# mypy: allow-untyped-defs
"""N-gram tables in Triton: the hash, a zero-copy gather of rows from pinned host memory, and their gate.

The hash takes one warp for each token, and is bound by latency.
The gather dequantises [tokens, heads] rows of FP4, FP8 or BF16, and is bound by PCIe's latency.
The gate takes one program for each token and stream, and is bound by memory.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.formats.triton_latent_cache import pointer_to, powers_of_two
from moeserve_kernels.ops.residual.ngram_embedding import reference
from moeserve_kernels.ops.residual.ngram_embedding.reference import (
    NgramGate,
    NgramGateSpec,
    NgramHash,
    NgramHashSpec,
    NgramLookup,
)
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

ROWS = 8
SMALLEST_MATCH = tl.constexpr(reference.SMALLEST_MATCH)


class TritonNgramHash(TritonKernel[NgramHashSpec], NgramHash):
    def __call__(self, history: Tensor, slots: Tensor, positions: Tensor, reach: Tensor) -> Tensor:
        spec, (kinds, heads) = self.spec, self.spec.primes.shape
        rows = spec.primes.new_empty(len(slots), kinds * heads)
        launch(
            _hash, (len(slots),), self.target, history, history.stride(0), slots, positions, reach,
            spec.classes, spec.multipliers, spec.primes, self.offsets, rows, spec.missing, spec.ends_text,
            kinds, heads, triton.next_power_of_2(kinds * heads), num_warps=1,
        )  # fmt: skip
        return rows


class TritonNgramLookup(TritonKernel[HostTable], NgramLookup):
    def __init__(self, table: HostTable, target: Target) -> None:
        super().__init__(table, target)
        shards, scales = ([one.data_ptr() for one in each] for each in (table.shards, table.scale_shards))
        if target.device.type == "cuda":
            shards, scales = table.device_addresses
        self._shards, self._alignment = torch.tensor(shards, device=target.device), math.gcd(16, *shards)
        self._scales = torch.tensor(scales, device=target.device) if scales else None

    @classmethod
    def refusal(cls, table: HostTable, target: Target) -> str | None:
        return super().refusal(table, target) or (
            None if table.scales is None else powers_of_two(table.group)
        )

    def __call__(self, rows: Tensor) -> Tensor:
        table = self.table
        output = rows.new_empty(len(rows), rows.shape[1] * table.channels, dtype=torch.bfloat16)
        launch(
            _gather, (triton.cdiv(rows.numel(), ROWS),), self.target, self._shards, len(table.values),
            self._scales, table.scale, rows.contiguous(), output, rows.numel(), CHANNELS=table.channels,
            ELEMENT="e2m1" if table.is_fp4 else plain_format(table.values.dtype, 0).name,
            GROUP=triton.next_power_of_2(table.group),
            GROUPS=triton.next_power_of_2(table.channels // table.group),
            EXPONENTS=table.scales is None or table.scales.dtype == torch.uint8, ALIGNMENT=self._alignment,
            ROWS=ROWS,
        )  # fmt: skip
        return output


class TritonNgramGate(TritonKernel[NgramGateSpec], NgramGate):
    def __call__(self, streams: Tensor, projected: Tensor, into: Tensor | None = None) -> None:
        tokens, count, channels = streams.shape
        launch(
            _gate, (tokens, count), self.target, streams, streams if into is None else into, projected,
            projected.stride(0), self.spec.weight, self.spec.eps, CHANNELS=channels,
            BLOCK=triton.next_power_of_2(channels), num_warps=8,
        )  # fmt: skip


@triton.jit(do_not_specialize=["history", "stride", "slots", "positions", "reach"])
def _hash(
    history, stride, slots, positions, reach, classes, multipliers, primes, offsets, rows,
    MISSING: tl.constexpr, ENDS_TEXT: tl.constexpr, KINDS: tl.constexpr, HEADS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < KINDS * HEADS
    prime, offset = tl.load(primes + columns, inside, 1), tl.load(offsets + columns, inside, 0)
    pdl_wait(PDL)
    newest = history + tl.load(slots + token).to(tl.int64) * stride + tl.load(positions + token)
    usable, mixed, ended = tl.load(reach + token), tl.zeros((BLOCK,), tl.int64), token < 0
    for back in tl.static_range(KINDS + 1):
        own = tl.maximum(tl.load(newest - back, back <= usable, MISSING), 0)
        if ENDS_TEXT and back > 0:
            ended |= own == MISSING
            own = tl.where(ended, MISSING, own)
        hashed = own.to(tl.int64) if classes is None else tl.load(classes + own)
        mixed ^= tl.where(back <= columns // HEADS + 1, hashed * tl.load(multipliers + back), 0)
    remainder = mixed % prime  # takes the dividend's sign, where torch's takes the divisor's
    remainder += tl.where(remainder < 0, prime, 0)
    tl.store(rows + token * (KINDS * HEADS) + columns, remainder + offset, inside)


@triton.jit(do_not_specialize=["shard_rows", "count"])
def _gather(
    shards, shard_rows, scales, scale, rows, output, count, CHANNELS: tl.constexpr, ELEMENT: tl.constexpr,
    GROUP: tl.constexpr, GROUPS: tl.constexpr, EXPONENTS: tl.constexpr, ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    place = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    groups = tl.arange(0, GROUPS)[None, :, None]
    columns, live = groups * GROUP + tl.arange(0, GROUP)[None, None, :], place < count
    row = tl.load(rows + place, live, 0)
    shard, row, inside = row // shard_rows, row % shard_rows, live & (columns < CHANNELS)
    if ELEMENT == "e2m1":
        table = tl.load(shards + shard).to(tl.pointer_type(tl.uint8))
        table = tl.multiple_of(table, (ALIGNMENT, ALIGNMENT, ALIGNMENT))
        pairs = groups * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, None, :]
        packed = tl.load(table + row * (CHANNELS // 2) + pairs, live & (pairs < CHANNELS // 2), 0)
        codes = tl.interleave(packed & 15, packed >> 4).to(tl.int16)
        # Placed in a float16's top bits, a code reads as its value over 2^14.
        x = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384
    else:
        table = tl.load(shards + shard).to(pointer_to(ELEMENT))
        table = tl.multiple_of(table, (ALIGNMENT, ALIGNMENT, ALIGNMENT))
        x = tl.load(table + row * CHANNELS + columns, inside, 0.0).to(tl.float32)
    x *= scale
    if scales is not None:
        at = tl.load(scales + shard).to(tl.pointer_type(tl.uint8)) + row * (CHANNELS // GROUP) + groups
        raw = tl.load(at, live & (groups < CHANNELS // GROUP), 0)
        if EXPONENTS:
            x *= (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            x *= raw.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    tl.store(output + place * CHANNELS + columns, x.to(tl.bfloat16), inside)


@triton.jit
def _gate(
    streams, into, projected, stride, weight, eps, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token, stream, count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    columns = tl.arange(0, BLOCK)
    inside, own = columns < CHANNELS, (token * count + stream) * CHANNELS + columns
    x = tl.load(streams + own, inside, 0.0).to(tl.float32)
    key = tl.load(projected + token * stride + stream * CHANNELS + columns, inside, 0.0).to(tl.float32)
    value = tl.load(projected + token * stride + count * CHANNELS + columns, inside, 0.0).to(tl.float32)
    sizes = tl.rsqrt(tl.sum(x * x) / CHANNELS + eps) * tl.rsqrt(tl.sum(key * key) / CHANNELS + eps)
    match = (
        tl.sum(x * key * tl.load(weight + stream * CHANNELS + columns, inside, 0.0)) * sizes * CHANNELS**-0.5
    )
    root = tl.sqrt(tl.maximum(tl.abs(match), SMALLEST_MATCH))
    added = tl.sigmoid(tl.where(match < 0, -root, root)) * value
    tl.store(into + own, (tl.load(into + own, inside, 0.0).to(tl.float32) + added).to(tl.bfloat16), inside)
