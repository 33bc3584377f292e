# mypy: allow-untyped-defs
"""Norms and partial RoPE, on query heads and on rows bound for a latent cache.

A program takes a few heads of one token, or one row. They are bound by memory, and for few tokens by latency.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations, Fp8Format
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.triton_latent_cache import PageLayout, format_refusal, powers_of_two, store_row
from moeserve_kernels.ops.attention.common.triton_rope import rotate
from moeserve_kernels.ops.attention.rotary.reference import (
    ApplyRope,
    ApplyRopeSpec,
    CacheWriter,
    CacheWriterSpec,
)
from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

VALUES_IN_A_BLOCK = 4096


class TritonApplyRope(TritonKernel[ApplyRopeSpec], ApplyRope):
    @classmethod
    def refusal(cls, spec: ApplyRopeSpec, target: Target) -> str | None:
        if spec.output_format and spec.dim % spec.output_format.group:
            return "needs whole groups of FP8 outputs in each head"
        return super().refusal(spec, target) or powers_of_two(spec.dim)

    def __call__(self, x: Tensor, positions: Tensor) -> Activations:
        output = ActivationBuffer((len(x), x.shape[1]), x.device, self.output_format, False)
        self.into(output.tensors, x, positions)
        return output.rows

    def into(self, output: tuple[Tensor, ...], x: Tensor, positions: Tensor) -> None:
        """`output` is an `ActivationBuffer`'s tensors, or some of their rows."""
        spec, format = self.spec, self.output_format or Fp8Format()
        block = max(VALUES_IN_A_BLOCK // spec.dim, 1)
        launch(
            _apply_rope, (len(x), triton.cdiv(spec.heads, block)), self.target, x, x.stride(0), positions,
            spec.rope.table, output, spec.eps, -1.0 if spec.backwards else 1.0, HEADS=spec.heads,
            DIM=spec.dim, ROPE=spec.rope.dims, FIRST=spec.first, INTERLEAVED=spec.rope.interleaved,
            BLOCK=block, GROUP=format.group, POWER_OF_TWO=format.power_of_two,
        )  # fmt: skip


@dataclass(frozen=True)
class WriterLayout:
    """All that a kernel knows of a `CacheWriterSpec` when it is compiled."""

    page: PageLayout
    block: int  # a power of two that covers the channels
    rope: int
    first: int
    interleaved: bool


def writer_arguments(spec: CacheWriterSpec, pages: Tensor) -> dict[str, Any]:
    """The keyword arguments that a kernel passes on to `write_row` or `finish_row`."""
    rope, page = spec.rope, PageLayout.of(LatentCache(pages, spec.format, spec.page_rows))
    block = triton.next_power_of_2(spec.format.channels)
    layout = WriterLayout(page, block, rope.dims if rope else 0, spec.first, bool(rope and rope.interleaved))
    table = rope.table if rope else None
    return {"table": table, "weight": spec.weight, "bias": spec.bias, "eps": spec.eps, "WRITER": layout}


class TritonCacheWriter(TritonKernel[CacheWriterSpec], CacheWriter):
    @classmethod
    def refusal(cls, spec: CacheWriterSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or format_refusal(spec.format)

    def __call__(self, x: Tensor, pages: Tensor, rows: Tensor, positions: Tensor | None = None) -> None:
        launch(
            _write, (len(x),), self.target, x, x.stride(0), pages, rows,
            rows if positions is None else positions, **writer_arguments(self.spec, pages), num_warps=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["positions"])
def _apply_rope(
    x, stride, positions, table, output, eps, sign, HEADS: tl.constexpr, DIM: tl.constexpr,
    ROPE: tl.constexpr, FIRST: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_column = head[:, None] * DIM
    source = x + token[:, None] * stride + first_column + tl.arange(0, DIM)[None, :]
    heads = tl.load(source, head[:, None] < HEADS, 0.0).to(tl.float32)
    if eps is not None:
        heads *= tl.rsqrt(tl.sum(heads * heads, axis=1) / DIM + eps)[:, None]
    position = tl.load(positions + token)
    if not INTERLEAVED:  # angles of the heads' own shape load in their layout, which spares three conversions
        position = tl.broadcast_to(position, (BLOCK,))
    rotated = rotate(heads, table, position, INTERLEAVED, ROPE, FIRST, sign)
    store_rows(rotated, output, token, head < HEADS, first_column, HEADS * DIM, GROUP, POWER_OF_TWO)


@triton.jit
def finish_row(x, pages, row, position, table, gain, bias, eps, WRITER: tl.constexpr):
    """Normalise, rotate and store float32 `x`, which is zero past the row's end. `gain` is already loaded."""
    PAGE: tl.constexpr = WRITER.page
    CHANNELS: tl.constexpr = PAGE.format.channels
    columns = tl.arange(0, WRITER.block)
    if bias is not None:
        x = tl.where(columns < CHANNELS, x - tl.sum(x) / CHANNELS, 0.0)
    if gain is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / CHANNELS + eps) * gain
    if bias is not None:
        x += tl.load(bias + columns, columns < CHANNELS, 0.0)
    if table is not None:
        x = rotate(x[None, :], table, position, WRITER.interleaved, WRITER.rope, WRITER.first).reshape(
            x.shape
        )
    store_row(pages, row, x, PAGE)


@triton.jit
def write_row(
    source, pages, row, position, table, weight, bias, eps, WRITER: tl.constexpr, PDL: tl.constexpr
):
    """`finish_row` from memory. It fetches all else, and then calls `pdl_wait` before it reads `source`."""
    columns = tl.arange(0, WRITER.block)
    inside = columns < WRITER.page.format.channels
    gain = None if weight is None else tl.load(weight + columns, inside, 0.0)
    position = tl.load(position + tl.arange(0, 1))
    if PDL and table is not None:
        prefetch(table + position.to(tl.int64) * WRITER.rope + tl.arange(0, 2) * (WRITER.rope // 2))
    pdl_wait(PDL)
    x = tl.load(source + columns, inside, 0.0).to(tl.float32)
    finish_row(x, pages, row, position, table, gain, bias, eps, WRITER)


@triton.jit(do_not_specialize=["rows", "positions"])
def _write(
    source, stride, pages, rows, positions, table, weight, bias, eps, WRITER: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    if row >= 0:
        write_row(
            source + token * stride, pages, row, positions + token, table, weight, bias, eps, WRITER, False
        )
