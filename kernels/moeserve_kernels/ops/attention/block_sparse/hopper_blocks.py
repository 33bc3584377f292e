"""Block-sparse attention on Hopper: neighbouring tokens share one gather, in the wgmma kernel."""

import torch
import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.paging import Chunks, PagedBatch
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttentionSpec
from moeserve_kernels.ops.attention.block_sparse.triton_blocks import TritonBlockAttention
from moeserve_kernels.ops.attention.gqa.hopper_attention import (
    PREFILL_ROWS,
    HopperAttention,
    HopperPrefill,
    shared_kernel,
)
from moeserve_kernels.ops.attention.gqa.triton_attention import HeadRuns, StepTensors
from moeserve_kernels.ops.attention.mla.reference import RowLists

BLOCK = 4
THREADS = 256


def _page_order(batch: PagedBatch, num_pages: int, page_size: int) -> Tensor:
    """For each page of the step's chunks, its index in their page tables. Sequences that share it agree."""
    chunks = batch.chunks
    assert chunks is not None
    tables = batch.page_table[chunks.slots, : triton.cdiv(chunks.max_context, page_size)]
    order = torch.arange(tables.shape[1], dtype=torch.int32, device=tables.device).expand_as(tables)
    pages = torch.where(order * page_size < chunks.lengths[:, None], tables, 0)
    return tables.new_empty(num_pages).scatter_(0, pages.flatten().long(), order.flatten())


class UnionBounds:
    """The sizes of block_unions.cu's arrays."""

    def __init__(self, spec: BlockAttentionSpec) -> None:
        self.tokens = (PREFILL_ROWS - 2) // spec.attention.sharing + 2
        self.words = triton.cdiv(spec.max_positions, 32 * BLOCK)
        self.blocks = 32 * min(triton.cdiv(self.tokens * (spec.top_k + 1), 32), self.words)
        self.shared_bytes = 4 * (2 * self.words + self.blocks // 32 * self.tokens + THREADS // 32)


class HopperBlockAttention(TritonBlockAttention):
    name = "hopper"

    def __init__(self, spec: BlockAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and self.output_format.group != 128:
            self.output_format = None
        dense, self._bounds = spec.attention, UnionBounds(spec)
        self._prefill = HopperPrefill(dense, self.output_format, target, sparse=True)
        self._unite = shared_kernel(
            "ops/attention/block_sparse/block_unions.cu", HEADS=dense.heads, KV_HEADS=dense.kv_heads,
            PAGE=dense.page_size, TOP_K=spec.top_k, MOST_WORDS=self._bounds.words,
            MOST_BLOCKS=self._bounds.blocks, THREADS=THREADS, SHARED_BYTES=self._bounds.shared_bytes,
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: BlockAttentionSpec, target: Target) -> str | None:  # type: ignore[override]
        if reason := HopperAttention.refusal(spec.attention, target):
            return reason
        if spec.block != BLOCK or spec.top_k % 4:
            return f"needs blocks of {BLOCK} tokens, and lists of a multiple of 4"
        if UnionBounds(spec).shared_bytes > target.shared_memory:
            return "needs more query heads to a key head, or a shorter context"
        return "rounds by a token's neighbours" if target.deterministic else None

    def over(
        self, lists: RowLists, slots: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch
    ) -> Activations:
        step = self._begin(qkv, cache, batch, self._new_output(qkv))
        if batch.decodes:
            self._gather(step, lists, slots, batch, batch.decodes.num_tokens)
        if batch.chunks:
            self._attend_unions(step, lists, batch, batch.chunks)
        return step.output.rows

    def _attend_unions(self, step: StepTensors, lists: RowLists, batch: PagedBatch, chunks: Chunks) -> None:
        runs, table = HeadRuns(chunks), step.table
        items = runs.blocks(self.spec.sharing, PREFILL_ROWS)
        capacity = min(self._bounds.blocks, 32 * triton.cdiv(chunks.max_context, 32 * BLOCK))
        members = table.new_empty(items, capacity // 32, self._bounds.tokens)
        unions = table.new_empty(items), table.new_empty(items, capacity), members, capacity
        order = batch.plan(_page_order, len(step.cache), self.spec.page_size)
        self._unite(
            (items, 1), table, table.stride(0), chunks.slots, chunks.lengths, chunks.starts,
            len(chunks.slots), lists.rows, lists.counts, order, *unions,
        )  # fmt: skip
        self._prefill(step, runs, unions)
