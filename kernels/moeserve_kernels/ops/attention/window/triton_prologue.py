# mypy: allow-untyped-defs
"""What precedes sliding-window attention: its plan, once a step, and each layer's norms and cache write.

Both take one program for each token and job, on a few kilobytes, so they are bound by launch latency. The
prologue joins three jobs to save two launches.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.triton_runs import RUN_ARGUMENTS, find_run, run_arguments
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.ops.attention.rotary.triton_rotary import (
    TritonCacheWriter,
    write_row,
    writer_arguments,
)
from moeserve_kernels.ops.attention.window.reference import (
    PrologueSpec,
    WindowCaches,
    WindowPlan,
    WindowPlanner,
    WindowPrologue,
    WindowSpec,
)
from moeserve_kernels.runtime.triton_common import pdl_trigger, pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch


class TritonWindowPlanner(TritonKernel[WindowSpec], WindowPlanner):
    def __call__(self, batch: PagedBatch) -> WindowPlan:
        spec, positions = self.spec, batch.positions
        ring_rows, scratch_rows, counts = (positions.new_empty(len(positions)) for _ in range(3))
        rows = positions.new_empty(len(positions), spec.size)
        launch(
            _plan, (len(positions),), self.target, *run_arguments(batch), positions, ring_rows, scratch_rows,
            rows, counts, SIZE=spec.size, RING=spec.ring, BLOCK=triton.next_power_of_2(spec.size),
            num_warps=1,
        )  # fmt: skip
        return WindowPlan(ring_rows, scratch_rows, RowLists(rows, counts))


class TritonWindowPrologue(TritonKernel[PrologueSpec], WindowPrologue):
    @classmethod
    def refusal(cls, spec: PrologueSpec, target: Target) -> str | None:
        return TritonCacheWriter.refusal(spec.writer, target)

    def __call__(
        self, x: Tensor, caches: WindowCaches, plan: WindowPlan, rope_positions: Tensor
    ) -> Activations:
        norm, rank = self.spec.query_norm, len(self.spec.query_norm.weight)
        output = ActivationBuffer((len(x), rank), x.device, self.norm.output_format)
        scratch = caches.rings if caches.scratch is None else caches.scratch
        launch(
            _prologue, (len(x), 2 if caches.scratch is None else 3), self.target, x, x.stride(0), norm.weight,
            norm.eps, output.tensors, caches.rings, plan.ring_rows, scratch, plan.scratch_rows,
            rope_positions, **writer_arguments(self.spec.writer, caches.rings), RANK=rank,
            BLOCK=max(triton.next_power_of_2(rank), 128), **output.constants, num_warps=2,
        )  # fmt: skip
        return output.rows


@triton.jit(do_not_specialize=[*RUN_ARGUMENTS, "positions"])
def _plan(
    decode_slots, decoded, width, chunk_slots, starts, chunks, positions, ring_rows, scratch_rows, rows,
    counts, SIZE: tl.constexpr, RING: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    token = tl.program_id(0)
    slot, sequence, before, after = find_run(token, decode_slots, decoded, width, chunk_slots, starts, chunks)
    position, back = tl.load(positions + token), tl.arange(0, BLOCK)
    own, count = chunks * RING + token - decoded, tl.where(slot != 0, tl.minimum(position + 1, SIZE), 0)
    tl.store(ring_rows + token, tl.where((slot != 0) & (after < RING), slot * RING + position % RING, -1))
    tl.store(scratch_rows + token, tl.where(token < decoded, -1, own))
    tl.store(counts + token, count)
    saved = tl.where(token < decoded, slot, sequence - decoded // width) * RING + (position - back) % RING
    seen = tl.where((token >= decoded) & (back <= before), own - back, saved)
    tl.store(rows + token * SIZE + back, tl.where(back < count, seen, -1), back < SIZE)


@triton.jit(do_not_specialize=["positions"])
def _prologue(
    x, stride, query_weight, query_eps, output, rings, ring_rows, scratch, scratch_rows, positions, table,
    weight, bias, eps, WRITER: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_trigger(PDL)
    token, job = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if job == 0:
        columns = tl.arange(0, BLOCK)[None, :]
        gain = tl.load(query_weight + columns, columns < RANK, 0.0)
        pdl_wait(PDL)
        latent = tl.load(x + token * stride + columns, columns < RANK, 0.0).to(tl.float32)
        normed = latent * tl.rsqrt(tl.sum(latent * latent) / RANK + query_eps) * gain
        rows = token + tl.arange(0, 1)
        store_rows(normed, output, rows, rows >= 0, 0, RANK, GROUP, POWER_OF_TWO)
    else:
        # The plan is older than the GEMM that gives `x`.
        row = tl.load(tl.where(job == 1, ring_rows, scratch_rows) + token)
        pages = tl.multiple_of(tl.where(job == 1, rings, scratch), 16)
        if row >= 0:
            source = x + token * stride + RANK
            write_row(source, pages, row, positions + token, table, weight, bias, eps, WRITER, PDL)
        else:
            pdl_wait(PDL)
