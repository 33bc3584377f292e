# mypy: allow-untyped-defs
"""Pools each group of tokens into one entry, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.compressor.reference import Compress, CompressSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

VALUES_IN_A_BLOCK = 8192


class TritonCompress(TritonKernel[CompressSpec], Compress):
    def __call__(self, projected: Tensor, rings: Tensor, runs: Runs) -> Tensor:
        spec, tokens = self.spec, len(projected)
        pooled = projected.new_empty(tokens, spec.dim, dtype=torch.bfloat16)
        span = triton.next_power_of_2(spec.span)
        columns = min(max(VALUES_IN_A_BLOCK // span, 16), triton.next_power_of_2(spec.dim))
        source = projected, projected.stride(0), rings, rings.stride(0), runs.slots, runs.positions
        shape = {"RING": rings.shape[1], "WIDTH": spec.width}
        launch(
            _pool, (tokens, triton.cdiv(spec.dim, columns)), self.target, *source, runs.before, spec.bias,
            pooled, **shape, RATIO=spec.ratio, DIM=spec.dim, SPAN=span, COLUMNS=columns, num_warps=8,
        )  # fmt: skip
        # Only now may the ring's old rows go.
        launch(
            _keep, (tokens,), self.target, *source, runs.after, **shape,
            BLOCK=triton.next_power_of_2(2 * spec.width),
        )  # fmt: skip
        return pooled


@triton.jit(do_not_specialize=["slots", "positions", "before"])
def _pool(
    projected, stride, rings, ring_stride, slots, positions, before, bias, pooled, RING: tl.constexpr,
    WIDTH: tl.constexpr, RATIO: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot, position = tl.load(slots + token).to(tl.int64), tl.load(positions + token)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    entry = tl.zeros((COLUMNS,), tl.float32)
    if (slot != 0) & ((position + 1) % RATIO == 0):
        back = tl.arange(0, SPAN)[:, None]
        present = (back < WIDTH // DIM * RATIO) & (back <= position)
        earlier = tl.maximum(position - back, 0)
        channels = tl.where(back < RATIO, WIDTH - DIM, 0) + columns[None, :]
        saved = rings + slot * ring_stride + earlier % RING * (2 * WIDTH)
        rows = tl.where(back <= tl.load(before + token), projected + (token - back) * stride, saved)
        live = present & (columns[None, :] < DIM)
        gates = tl.load(rows + WIDTH + channels, live, 0.0)
        if bias is not None:
            gates += tl.load(bias + earlier % RATIO * WIDTH + channels, live, 0.0)
        gates = tl.where(present, gates, float("-inf"))
        weights = tl.exp(gates - tl.max(gates, axis=0)[None, :])
        entry = tl.sum(tl.load(rows + channels, live, 0.0) * weights, axis=0) / tl.sum(weights, axis=0)
    tl.store(pooled + token * DIM + columns, entry.to(tl.bfloat16), columns < DIM)


@triton.jit(do_not_specialize=["slots", "positions", "after"])
def _keep(
    projected, stride, rings, ring_stride, slots, positions, after, RING: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    live = (slot != 0) & (tl.load(after + token) < RING) & (columns < 2 * WIDTH)
    saved = rings + slot * ring_stride + tl.load(positions + token) % RING * (2 * WIDTH)
    tl.store(saved + columns, tl.load(projected + token * stride + columns, live), live)
