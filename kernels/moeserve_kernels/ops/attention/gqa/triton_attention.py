"""Launches the Triton attention kernels for a step's decodes and chunks."""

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


@dataclass(frozen=True)
class StepTensors:
    """What the attention kernels of one layer and step read and write."""

    queries: Tensor
    cache: Tensor
    table: Tensor
    gates: Tensor | None
    output: ActivationBuffer

    @property
    def gate_arguments(self) -> tuple[Tensor | None, int]:
        return self.gates, 0 if self.gates is None else self.gates.stride(0)


class TritonAttention(TritonKernel[AttentionSpec], Attention):
    ctas_per_sm = 3

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._norms = torch.stack(spec.qk_norms) if spec.qk_norms else None
        self._shape = spec.heads, spec.kv_heads, spec.head_dim, spec.page_size, spec.local_chunk or 0
        if self.output_format and spec.head_dim % self.output_format.group:
            self.output_format = None  # a group would span heads, so the next GEMM quantises instead
        roomy = target.fits_large_tiles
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
        step = self._begin(qkv, cache, batch, self._new_output(qkv))
        if batch.decodes and self.target.deterministic:
            # Prefill's arithmetic, so that a token's result is the same whichever way it is scheduled.
            self._attend_runs(step, HeadRuns(batch.decodes), replace(self.prefill_tile, rows=64, warps=4))
        elif batch.decodes:
            self._decode(step, batch.decodes)
        if batch.chunks:
            self._attend_runs(step, HeadRuns(batch.chunks), self.prefill_tile)
        return step.output.rows

    def append(self, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> None:
        append(qkv, 0, cache, batch, self.spec, self._norms, self.target)

    def _new_output(self, qkv: Tensor) -> ActivationBuffer:
        shape = len(qkv), self.spec.heads * self.spec.head_dim
        return ActivationBuffer(shape, qkv.device, self.output_format, keep_plain=False)

    def _begin(
        self, qkv: Tensor, cache: Tensor, batch: PagedBatch, output: ActivationBuffer, first_token: int = 0
    ) -> StepTensors:
        """Append the step's keys and values from `first_token` on."""
        queries = append(qkv, first_token, cache, batch, self.spec, self._norms, self.target)
        gates = qkv[:, self.spec.qkv_channels :] if self.spec.gated else None
        return StepTensors(queries, cache, batch.page_table, gates, output)

    def _attend_runs(self, step: StepTensors, runs: HeadRuns, tile: AttentionTile) -> None:
        spec = self.spec
        launch(
            prefill, (runs.blocks(spec.sharing, tile.rows) * spec.kv_heads,), self.target,
            step.queries, step.cache, step.table, step.table.stride(0), *runs.arguments, *step.gate_arguments,
            step.output.tensors, spec.score_scale, spec.value_scale, *self._shape, tile.rows, tile.keys,
            **step.output.constants, num_warps=tile.warps, num_stages=tile.stages,
            enable_fp_fusion=not self.target.deterministic,
        )  # fmt: skip

    def _decode(self, step: StepTensors, decodes: Decodes) -> None:
        spec, tile, width = self.spec, self.decode_tile, decodes.width
        grid = len(decodes.slots) * spec.kv_heads, triton.cdiv(width * spec.sharing, tile.rows)
        wanted = min(max(self.ctas_per_sm * self.target.num_sms // (grid[0] * grid[1]), 1), MANY_SPLITS)
        splits = max(wanted, FEW_SPLITS // 2)
        partial, lses = self._new_splits(step, decodes.num_tokens, splits)
        launch(
            decode, (*grid, splits), self.target,
            step.queries, step.cache, step.table, step.table.stride(0), decodes.slots, decodes.lengths, width,
            wanted, partial, lses, spec.score_scale, *self._shape, tile.rows, tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        self._merge_splits(step, partial, lses, decodes.lengths, width, wanted)

    def _new_splits(self, step: StepTensors, tokens: int, splits: int) -> tuple[Tensor, Tensor]:
        """Room for each split's output and log-sum-exp."""
        lses = torch.empty(tokens, self.spec.heads, splits, device=step.queries.device)
        return lses.new_empty(*lses.shape, self.spec.head_dim), lses

    def _merge_splits(
        self, step: StepTensors, partial: Tensor, lses: Tensor, lengths: Tensor | None = None, width: int = 1,
        wanted: int = 1,
    ) -> None:  # fmt: skip
        spec, (tokens, heads, splits) = self.spec, lses.shape
        few = splits <= FEW_SPLITS
        launch(
            merge, (tokens, heads), self.target,
            partial, lses, lengths, width, wanted, splits, *step.gate_arguments, step.output.tensors,
            spec.value_scale, heads, spec.head_dim, spec.local_chunk or 0, self.decode_tile.keys,
            FEW_SPLITS if few else MANY_SPLITS, **step.output.constants, num_warps=1 if few else 4,
        )  # fmt: skip
