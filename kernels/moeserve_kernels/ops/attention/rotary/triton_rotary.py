# mypy: allow-untyped-defs
"""Norms and partial RoPE, on query heads and on rows bound for a cache, in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.triton_latent_cache import PageLayout, format_refusal, powers_of_two, store_row
from moeserve_kernels.ops.attention.mla.triton_rope import rotate
from moeserve_kernels.ops.attention.rotary.reference import (
    ApplyRope,
    ApplyRopeSpec,
    CacheWriter,
    CacheWriterSpec,
)
from moeserve_kernels.runtime.triton_common import pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

VALUES_IN_A_BLOCK = 4096


class TritonApplyRope(TritonKernel[ApplyRopeSpec], ApplyRope):
    @classmethod
    def refusal(cls, spec: ApplyRopeSpec, target: Target) -> str | None:
        if spec.output_format and spec.dim % spec.output_format.group:
            return "needs whole groups of FP8 outputs in each head"
        return super().refusal(spec, target) or powers_of_two(spec.dim)

    def __call__(self, x: Tensor, positions: Tensor) -> Activations:
        spec, tokens = self.spec, len(x)
        together = spec.heads // spec.groups
        output = ActivationBuffer(
            (spec.groups * tokens, together * spec.dim), x.device, self.output_format, False
        )
        block = max(VALUES_IN_A_BLOCK // spec.dim, 1)
        launch(
            _turn, (tokens, triton.cdiv(spec.heads, block)), self.target, x, x.stride(0), positions,
            spec.rope.table, output.tensors, spec.eps, -1.0 if spec.backwards else 1.0, HEADS=spec.heads,
            TOGETHER=together, DIM=spec.dim, ROPE=spec.rope.dims, FIRST=spec.first,
            INTERLEAVED=spec.rope.interleaved, BLOCK=block, **output.constants,
        )  # fmt: skip
        return output.rows


class TritonCacheWriter(TritonKernel[CacheWriterSpec], CacheWriter):
    @classmethod
    def refusal(cls, spec: CacheWriterSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or format_refusal(spec.format)

    def __call__(self, x: Tensor, pages: Tensor, rows: Tensor, positions: Tensor | None = None) -> None:
        spec, rope = self.spec, self.spec.rope
        launch(
            _write, (len(x),), self.target, x, x.stride(0), pages, rows, positions,
            rope.table if rope else None, spec.weight, spec.bias, spec.eps,
            PAGE=PageLayout.of(self.cache(pages)), BLOCK=triton.next_power_of_2(spec.format.channels),
            ROPE=rope.dims if rope else 0, FIRST=spec.first, INTERLEAVED=bool(rope and rope.interleaved),
            num_warps=1,
        )  # fmt: skip


@triton.jit(do_not_specialize=["positions"])
def _turn(
    x, stride, positions, table, output, eps, sign, HEADS: tl.constexpr, TOGETHER: tl.constexpr,
    DIM: tl.constexpr, ROPE: tl.constexpr, FIRST: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = head[:, None] * DIM + tl.arange(0, DIM)[None, :]
    heads = tl.load(x + token * stride + columns, head[:, None] < HEADS, 0.0).to(tl.float32)
    if eps is not None:
        heads *= tl.rsqrt(tl.sum(heads * heads, axis=1) / DIM + eps)[:, None]
    turned = rotate(
        heads, table, tl.load(positions + token + tl.arange(0, 1)), INTERLEAVED, ROPE, FIRST, sign
    )
    rows, first_column = head // TOGETHER * tl.num_programs(0) + token, (head % TOGETHER * DIM)[:, None]
    store_rows(turned, output, rows, head < HEADS, first_column, TOGETHER * DIM, GROUP, POWER_OF_TWO)


@triton.jit(do_not_specialize=["rows", "positions"])
def _write(
    source, stride, pages, rows, positions, table, weight, bias, eps, PAGE: tl.constexpr, BLOCK: tl.constexpr,
    ROPE: tl.constexpr, FIRST: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    CHANNELS: tl.constexpr = PAGE.format.channels
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + token)
    if row < 0:
        return
    columns = tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    x = tl.load(source + token * stride + columns, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / CHANNELS, 0.0)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / CHANNELS + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0)
    if table is not None:
        position = tl.load(positions + token + tl.arange(0, 1))
        x = rotate(x[None, :], table, position, INTERLEAVED, ROPE, FIRST).reshape(BLOCK)
    store_row(pages, row, x, PAGE)
