"""Launches the Triton attention kernels for a step's decodes and chunks."""

import math
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.paging import Chunks, Decodes, PagedBatch
from moeserve_kernels.ops.attention.gqa.reference import Attention, AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_append import append
from moeserve_kernels.ops.attention.gqa.triton_decode import decode, merge
from moeserve_kernels.ops.attention.gqa.triton_prefill import prefill
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch, triton_refusal

FEW_SPLITS, MANY_SPLITS = 8, 64


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class HeadRuns:
    """Runs of queries as the prefill kernels take them: chunks by their starts, decodes by their width."""

    sequences: Chunks | Decodes

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor | None, int, int]:
        runs = self.sequences
        starts, width = (runs.starts, 0) if isinstance(runs, Chunks) else (None, runs.width)
        return runs.slots, runs.lengths, starts, len(runs.slots), width

    def blocks(self, rows_a_token: int, rows_a_block: int) -> int:
        runs = self.sequences
        if isinstance(runs, Decodes):
            return len(runs.slots) * triton.cdiv(runs.width * rows_a_token, rows_a_block)
        return len(runs.tokens) * rows_a_token // rows_a_block + len(runs.slots)


class TritonAttention(TritonKernel[AttentionSpec], Attention):
    blocks_per_multiprocessor = 3

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._norms = torch.stack(spec.qk_norms) if spec.qk_norms else None
        k_scale, self._v_scale = spec.kv_scales or (1.0, 1.0)
        self._scale = spec.scale * k_scale * math.log2(math.e)
        self._shape = spec.heads, spec.kv_heads, spec.head_dim, spec.page_size, spec.local_chunk or 0
        self._sharing = spec.heads // spec.kv_heads
        if self.output_format and spec.head_dim % self.output_format.group:
            self.output_format = None  # a group would span heads, so the next product quantises instead
        roomy = target.shared_memory > 200_000
        keys = 64 if roomy or spec.head_dim <= 128 else 32
        stages = 3 if roomy and spec.head_dim <= 128 else 2
        self.prefill_tile = AttentionTile(128 if roomy else 64, keys, 8 if roomy else 4, stages)
        self.decode_tile = AttentionTile(16, keys, 4, 2 * stages - 1)

    @classmethod
    def refusal(cls, spec: AttentionSpec, target: Target) -> str | None:
        if spec.head_dim not in (16, 32, 64, 128, 256):
            return "needs a head size that is a power of two from 16 to 256"
        if spec.page_size & (spec.page_size - 1):
            return "needs a page size that is a power of two"
        return triton_refusal(target)

    def __call__(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Activations:
        shape = len(qkv), self.spec.heads * self.spec.head_dim
        output = ActivationBuffer(shape, qkv.device, self.output_format, keep_plain=False)
        self._attend_step(qkv, cache, batch, output)
        return output.rows

    def _attend_step(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        output: ActivationBuffer,
        skip_decodes: bool = False,
    ) -> None:
        decodes, chunks, table = batch.decodes, batch.chunks, batch.page_table
        first_token = decodes.num_tokens if decodes and skip_decodes else 0
        queries = append(qkv, first_token, cache, batch, self.spec, self._norms, self.target)
        if decodes and self.target.deterministic:
            # Prefill's arithmetic, so that a token's result is the same whichever way it is scheduled.
            tile = replace(self.prefill_tile, rows=64, warps=4)
            self._attend_runs(queries, cache, table, HeadRuns(decodes), tile, output)
        elif decodes and not skip_decodes:
            self._decode(queries, cache, table, decodes, output)
        if chunks:
            self._attend_runs(queries, cache, table, HeadRuns(chunks), self.prefill_tile, output)

    def _attend_runs(
        self,
        queries: Tensor,
        cache: Tensor,
        table: Tensor,
        runs: HeadRuns,
        tile: AttentionTile,
        output: ActivationBuffer,
    ) -> None:
        launch(
            prefill, (runs.blocks(self._sharing, tile.rows) * self.spec.kv_heads,), self.target,
            queries, cache, table, table.stride(0), *runs.arguments, output.tensors, self._scale,
            self._v_scale, *self._shape, tile.rows, tile.keys, **output.constants, num_warps=tile.warps,
            num_stages=tile.stages, enable_fp_fusion=not self.target.deterministic,
        )  # fmt: skip

    def _decode(
        self, queries: Tensor, cache: Tensor, table: Tensor, decodes: Decodes, output: ActivationBuffer
    ) -> None:
        spec, tile, width = self.spec, self.decode_tile, decodes.width
        grid = len(decodes.slots) * spec.kv_heads, triton.cdiv(width * self._sharing, tile.rows)
        resident = self.blocks_per_multiprocessor * self.target.num_sms
        wanted = min(max(resident // (grid[0] * grid[1]), 1), MANY_SPLITS)
        splits = max(wanted, FEW_SPLITS // 2)
        partial = torch.empty(decodes.num_tokens, spec.heads, splits, spec.head_dim, device=queries.device)
        log_totals = torch.empty(decodes.num_tokens, spec.heads, splits, device=queries.device)
        launch(
            decode, (*grid, splits), self.target,
            queries, cache, table, table.stride(0), decodes.slots, decodes.lengths, width, wanted, partial,
            log_totals, self._scale, *self._shape, tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        few = splits <= FEW_SPLITS
        launch(
            merge, (decodes.num_tokens, spec.heads), self.target,
            partial, log_totals, decodes.lengths, width, wanted, splits, output.tensors, self._v_scale,
            spec.heads, spec.head_dim, spec.local_chunk or 0, tile.keys, FEW_SPLITS if few else MANY_SPLITS,
            **output.constants, num_warps=1 if few else 4,
        )  # fmt: skip
