# mypy: allow-untyped-defs
"""N-gram tables in Triton: rows come straight from host memory, and are gated into the streams."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.formats.triton_latent_cache import pointer_to, powers_of_two
from moeserve_kernels.ops.residual.ngram_embedding import reference
from moeserve_kernels.ops.residual.ngram_embedding.reference import NgramGate, NgramGateSpec, NgramLookup
from moeserve_kernels.ops.residual.ngram_embedding.table import HostTable
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

ROWS = 8
SMALLEST_MATCH = tl.constexpr(reference.SMALLEST_MATCH)


class TritonNgramLookup(TritonKernel[HostTable], NgramLookup):
    def __init__(self, table: HostTable, target: Target) -> None:
        super().__init__(table, target)
        shards = [shard.data_ptr() for shard in table.shards]
        self._scales = None if table.scales is None else table.scales.data_ptr()
        if target.device.type == "cuda":
            shards, self._scales = table.device_addresses
        self._shards, self._alignment = torch.tensor(shards, device=target.device), math.gcd(16, *shards)

    @classmethod
    def refusal(cls, table: HostTable, target: Target) -> str | None:
        grouped = () if table.scales is None else (table.values.shape[1], table.group)
        return super().refusal(table, target) or powers_of_two(*grouped)

    def __call__(self, rows: Tensor) -> Tensor:
        values = self.table.values
        output = rows.new_empty(len(rows), rows.shape[1] * values.shape[1], dtype=torch.bfloat16)
        launch(
            _gather, (triton.cdiv(rows.numel(), ROWS),), self.target, self._shards, len(values), self._scales,
            self.table.scale, rows.contiguous(), output, rows.numel(), CHANNELS=values.shape[1],
            ELEMENT=plain_format(values.dtype, 0).name, GROUP=triton.next_power_of_2(self.table.group),
            ALIGNMENT=self._alignment, ROWS=ROWS,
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


@triton.jit(do_not_specialize=["shard_rows", "scales", "count"])
def _gather(
    shards, shard_rows, scales, scale, rows, output, count, CHANNELS: tl.constexpr, ELEMENT: tl.constexpr,
    GROUP: tl.constexpr, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    place = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
    groups = tl.arange(0, (CHANNELS + GROUP - 1) // GROUP)[None, :, None]
    columns, live = groups * GROUP + tl.arange(0, GROUP)[None, None, :], place < count
    row = tl.load(rows + place, live, 0)
    table = tl.multiple_of(
        tl.load(shards + row // shard_rows).to(pointer_to(ELEMENT)), (ALIGNMENT, ALIGNMENT, ALIGNMENT)
    )
    inside = live & (columns < CHANNELS)
    x = tl.load(table + row % shard_rows * CHANNELS + columns, inside, 0.0).to(tl.float32) * scale
    if scales is not None:
        exponents = tl.load(
            scales.to(tl.int64).to(pointer_to("ue8m0")) + row * (CHANNELS // GROUP) + groups, live, 0
        )
        x *= (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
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
