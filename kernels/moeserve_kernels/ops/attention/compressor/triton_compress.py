# mypy: allow-untyped-defs
"""The compressor: a softmax over a group's tokens for each channel, then the entry's norm, RoPE and write.

One program serves each token, and only one that closes a group does more than save its row in the ring.
Prompts are bound by reading the float32 projections once, and decodes by latency. So where decodes pool
long groups, a program takes only a slice of the channels, and a second launch finishes the entries.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.formats.triton_runs import RUN_ARGUMENTS, find_run, run_arguments
from moeserve_kernels.ops.attention.compressor.reference import (
    Compress,
    CompressionPlan,
    CompressionPlanner,
    CompressSpec,
)
from moeserve_kernels.ops.attention.rotary.reference import CacheWriterSpec
from moeserve_kernels.ops.attention.rotary.triton_rotary import (
    TritonCacheWriter,
    finish_row,
    writer_arguments,
)
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

VALUES_IN_A_BLOCK = 16384
SLICE = 64  # channels
PLANNED = ["slots", "positions", "before", "after"]
NO_WRITER = dict.fromkeys(("table", "weight", "bias", "eps", "WRITER"))


class TritonCompressionPlanner(TritonKernel[int], CompressionPlanner):
    def __call__(self, batch: PagedBatch) -> CompressionPlan:
        positions = batch.positions
        fields = [positions.new_empty(len(positions)) for _ in range(7)]
        launch(
            _plan, (len(positions),), self.target, *run_arguments(batch), positions, batch.rope_positions,
            batch.cache_rows, tuple(fields), self.spec, num_warps=1,
        )  # fmt: skip
        slots, sequences, before, after, rows, rope_positions, visible = fields
        runs = Runs(positions, slots, sequences, before, after)
        return CompressionPlan(runs, rows, rope_positions, visible, batch.chunks is not None)


class TritonCompress(TritonKernel[CompressSpec], Compress):
    @classmethod
    def refusal(cls, spec: CompressSpec, target: Target) -> str | None:
        return (
            TritonCacheWriter.refusal(spec.writer, target) if spec.writer else super().refusal(spec, target)
        )

    def __call__(self, projected: Tensor, rings: Tensor, plan: CompressionPlan) -> Tensor:
        pooled = projected.new_empty(len(projected), self.spec.dim, dtype=torch.bfloat16)
        self._launch(projected, rings, plan, pooled, None)
        return pooled

    def write(self, projected: Tensor, rings: Tensor, plan: CompressionPlan, pages: Tensor) -> None:
        assert self.spec.writer
        if self._slices(plan):
            writer = TritonCacheWriter(self.spec.writer, self.target)
            writer(self(projected, rings, plan), pages, plan.rows, plan.rope_positions)
        else:
            self._launch(projected, rings, plan, pages, self.spec.writer)

    def _slices(self, plan: CompressionPlan) -> bool:
        """The order of the sums follows the block, so deterministic mode has only one."""
        long = self.spec.span * self.spec.dim > VALUES_IN_A_BLOCK
        return long and not plan.has_chunks and not self.target.deterministic

    def _launch(
        self, projected: Tensor, rings: Tensor, plan: CompressionPlan, output: Tensor,
        writer: CacheWriterSpec | None,
    ) -> None:  # fmt: skip
        spec, runs = self.spec, plan.runs
        block = SLICE if self._slices(plan) else triton.next_power_of_2(spec.dim)
        rows = min(triton.next_power_of_2(spec.span), max(VALUES_IN_A_BLOCK // block, 1))
        grid = len(projected), triton.cdiv(spec.dim, block)
        # A chunk overwrites rows of the ring that its first groups read. A decode only takes spare ones.
        for pools, saves in ((1, 0), (0, 1)) if plan.has_chunks else ((1, 1),):
            launch(
                _compress, grid, self.target, projected, projected.stride(0), rings,
                rings.stride(0), runs.slots, runs.positions, runs.before, runs.after, spec.bias, output,
                plan.rows, plan.rope_positions, pools, saves,
                **(writer_arguments(writer, output) if writer else NO_WRITER), RING=rings.shape[1],
                WIDTH=spec.width, RATIO=spec.ratio, DIM=spec.dim, ROWS=rows, BLOCK=block,
                num_warps=min(max(rows * block // 1024, 1), 16),
            )  # fmt: skip


@triton.jit(do_not_specialize=[*RUN_ARGUMENTS, "positions", "rope_positions", "cache_rows", "ratio"])
def _plan(
    decode_slots, decoded, width, chunk_slots, starts, chunks, positions, rope_positions, cache_rows, fields,
    ratio, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0)
    slot, sequence, before, after = find_run(token, decode_slots, decoded, width, chunk_slots, starts, chunks)
    position = tl.load(positions + token)
    row = tl.where((slot != 0) & (position % ratio == ratio - 1), tl.load(cache_rows + token) // ratio, -1)
    first = tl.load(rope_positions + token) - position % ratio
    values = slot, sequence, before, after, row, first, tl.where(slot != 0, (position + 1) // ratio, 0)
    for i in tl.static_range(len(fields)):
        tl.store(fields[i] + token, values[i])


@triton.jit
def _pool(
    own, stride, ring, position, before, gate_bias, RING: tl.constexpr, WIDTH: tl.constexpr,
    RATIO: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The entry of the group that ends at `position`, whose last row is `own`."""
    SPAN: tl.constexpr = WIDTH // DIM * RATIO
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    peak, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    entry = total
    for first in range(0, SPAN, ROWS):
        back = first + tl.arange(0, ROWS)[:, None]
        present, earlier = (back < SPAN) & (back <= position), tl.maximum(position - back, 0)
        channels, live = tl.where(back < RATIO, WIDTH - DIM, 0) + columns, present & (columns < DIM)
        rows = tl.where(back <= before, own - back * stride, ring + earlier % RING * (2 * WIDTH))
        values, gates = tl.load(rows + channels, live, 0.0), tl.load(rows + WIDTH + channels, live, 0.0)
        if gate_bias is not None:
            gates += tl.load(gate_bias + earlier % RATIO * WIDTH + channels, live, 0.0)
        gates = tl.where(present, gates, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(gates, axis=0))
        weights, rescale = tl.exp(gates - new_peak[None, :]), tl.exp(peak - new_peak)
        entry = entry * rescale + tl.sum(values * weights, axis=0)
        peak, total = new_peak, total * rescale + tl.sum(weights, axis=0)
    return (entry / total).to(tl.bfloat16)


@triton.jit(do_not_specialize=[*PLANNED, "rows", "rope_positions", "pools", "saves"])
def _compress(
    projected, stride, rings, ring_stride, slots, positions, before, after, gate_bias, output, rows,
    rope_positions, pools, saves, table, weight, bias, eps, WRITER: tl.constexpr, RING: tl.constexpr,
    WIDTH: tl.constexpr, RATIO: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """`output` is a cache's pages if there is a WRITER, and else a row for each token."""
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot, position, row = (
        tl.load(slots + token).to(tl.int64),
        tl.load(positions + token),
        tl.load(rows + token),
    )
    own, ring, fresh = projected + token * stride, rings + slot * ring_stride, tl.load(before + token)
    if (saves != 0) & (slot != 0) & (tl.load(after + token) < RING):
        channels = tl.arange(0, 2 * WIDTH // DIM)[:, None] * DIM + columns[None, :]
        inside = columns[None, :] < DIM
        tl.store(ring + position % RING * (2 * WIDTH) + channels, tl.load(own + channels, inside), inside)
    if (pools != 0) & (row >= 0):
        entry = _pool(own, stride, ring, position, fresh, gate_bias, RING, WIDTH, RATIO, DIM, ROWS, BLOCK)
        if WRITER is None:
            tl.store(output + token * DIM + columns, entry, columns < DIM)
        else:
            gain = None if weight is None else tl.load(weight + columns, columns < DIM, 0.0)
            first = tl.load(rope_positions + token + tl.arange(0, 1))
            finish_row(entry.to(tl.float32), output, row, first, table, gain, bias, eps, WRITER)
    elif WRITER is None:
        tl.store(output + token * DIM + columns, 0.0, (columns < DIM) & (pools != 0))
