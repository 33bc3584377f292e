"""Launches the Triton attention kernels for a step's decodes and chunks."""

import math
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from moeserve_kernels.attention.reference import Attention, AttentionSpec
from moeserve_kernels.attention.triton_append import append
from moeserve_kernels.attention.triton_decode import decode, merge
from moeserve_kernels.attention.triton_prefill import prefill
from moeserve_kernels.launch import TritonKernel, launch, triton_refusal
from moeserve_kernels.paging import Chunks, Decodes, PagedBatch
from moeserve_kernels.rows import Rows, RowsBuffer
from moeserve_kernels.target import Target

FEW_SPLITS, MANY_SPLITS = 8, 64


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int
    warps: int
    stages: int


class TritonAttention(TritonKernel[AttentionSpec], Attention):
    blocks_per_multiprocessor = 2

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

    def __call__(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Rows:
        queries = append(qkv, cache, batch, self.spec, self._norms, self.target)
        output = RowsBuffer((len(queries), queries.shape[1]), qkv.device, self.output_format)
        if batch.decodes and self.target.deterministic:
            self._decode_unsplit(queries, cache, batch.page_table, batch.decodes, output)
        elif batch.decodes:
            self._decode(queries, cache, batch.page_table, batch.decodes, output)
        if batch.chunks:
            self._prefill(queries, cache, batch.page_table, batch.chunks, output)
        return output.rows

    def _prefill(
        self, queries: Tensor, cache: Tensor, table: Tensor, chunks: Chunks, output: RowsBuffer
    ) -> None:
        tile, tokens = self.prefill_tile, chunks.host_starts[-1] - chunks.host_starts[0]
        blocks = tokens * self._sharing // tile.rows + len(chunks.slots)
        sequences = chunks.slots, chunks.lengths, chunks.starts, len(chunks.slots), 0
        self._launch_prefill(queries, cache, table, sequences, blocks, tile, output)

    def _decode_unsplit(
        self, queries: Tensor, cache: Tensor, table: Tensor, decodes: Decodes, output: RowsBuffer
    ) -> None:
        """Prefill's arithmetic, so that a token's result is the same whichever way it is scheduled."""
        tile = AttentionTile(64, self.prefill_tile.keys, 4, self.decode_tile.stages)
        blocks = len(decodes.slots) * triton.cdiv(decodes.width * self._sharing, tile.rows)
        sequences = decodes.slots, decodes.lengths, None, len(decodes.slots), decodes.width
        self._launch_prefill(queries, cache, table, sequences, blocks, tile, output)

    def _launch_prefill(
        self,
        queries: Tensor,
        cache: Tensor,
        table: Tensor,
        sequences: tuple[Tensor, Tensor, Tensor | None, int, int],
        blocks: int,
        tile: AttentionTile,
        output: RowsBuffer,
    ) -> None:
        launch(
            prefill, (blocks * self.spec.kv_heads,), self.target,
            queries, cache, table, table.stride(0), *sequences, output.tensors, self._scale, self._v_scale,
            *self._shape, tile.rows, tile.keys, **output.constants, num_warps=tile.warps, num_stages=tile.stages,
            enable_fp_fusion=not self.target.deterministic,
        )  # fmt: skip

    def _decode(
        self, queries: Tensor, cache: Tensor, table: Tensor, decodes: Decodes, output: RowsBuffer
    ) -> None:
        spec, tile, width = self.spec, self.decode_tile, decodes.width
        grid = len(decodes.slots) * spec.kv_heads, triton.cdiv(width * self._sharing, tile.rows)
        resident = self.blocks_per_multiprocessor * self.target.multiprocessors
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
