"""Block-sparse attention on Hopper: neighbouring tokens of a prompt, or drafts, share one gather."""

import triton
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.paging import Decodes, PagedBatch
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttentionSpec
from moeserve_kernels.ops.attention.block_sparse.triton_blocks import TritonBlockAttention
from moeserve_kernels.ops.attention.block_sparse.triton_unions import attend_unions, order_pages
from moeserve_kernels.ops.attention.gqa.hopper_attention import PREFILL_ROWS, HopperAttention, HopperPrefill
from moeserve_kernels.ops.attention.gqa.triton_attention import AttentionTile, HeadRuns, StepTensors
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.runtime.cuda.launch import shared_kernel
from moeserve_kernels.runtime.triton_launch import launch

BLOCK = 4
THREADS = 256
DRAFT_ROWS = 64  # of a decode's tokens times the query heads that share a key head

Unions = tuple[Tensor, Tensor, Tensor, int]  # as in prefill_items.cuh


def _page_order(batch: PagedBatch, num_pages: int, page_size: int, target: Target) -> Tensor:
    table, order = batch.page_table, batch.page_table.new_empty(num_pages)
    for runs in batch.decodes, batch.chunks:
        if runs is not None:
            arguments = table, table.stride(0), runs.slots, runs.lengths, order, page_size
            launch(order_pages, (len(runs.slots),), target, *arguments)
    return order


class UnionBounds:
    """The sizes of block_unions.cu's arrays."""

    def __init__(self, spec: BlockAttentionSpec) -> None:
        self.tokens = (PREFILL_ROWS - 2) // spec.attention.sharing + 2
        self.words = triton.cdiv(spec.max_positions, 32 * BLOCK)
        self.blocks = 32 * min(triton.cdiv(self.tokens * (spec.top_k + 1), 32), self.words)
        self.shared_bytes = 4 * (2 * self.words + self.blocks // 32 * self.tokens + THREADS // 32)


class HopperBlockAttention(TritonBlockAttention):
    name = "hopper"
    draft_tile = AttentionTile(DRAFT_ROWS, keys=32, warps=4, stages=3)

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
        decodes, chunks, sharing = batch.decodes, batch.chunks, self.spec.sharing
        unions = None
        if decodes and 1 < decodes.width <= DRAFT_ROWS // sharing and self._worth_uniting(decodes):
            most_blocks = decodes.width * (self.top_k + 2)
            unions = self._unions(HeadRuns(decodes), most_blocks, lists, len(cache), batch)
        step = self._begin(qkv, cache, batch, self._new_output(qkv))
        if decodes and unions:
            self._attend_drafts(step, unions, slots, decodes)
        elif decodes:
            self._gather(step, lists, slots, batch, decodes.num_tokens)
        if chunks:
            runs, most_blocks = HeadRuns(chunks), triton.cdiv(chunks.max_context, BLOCK)
            self._prefill(step, runs, self._unions(runs, most_blocks, lists, len(cache), batch))
        return step.output.rows

    def _worth_uniting(self, decodes: Decodes) -> bool:
        """With fewer tokens, latency bounds the gather, and L2 serves the blocks that they share."""
        return 2 * decodes.num_tokens * self.spec.kv_heads > self.target.num_sms

    def _unions(
        self, runs: HeadRuns, most_blocks: int, lists: RowLists, num_pages: int, batch: PagedBatch
    ) -> Unions:
        table, items = batch.page_table, runs.blocks(self.spec.sharing, PREFILL_ROWS)
        capacity = min(self._bounds.blocks, 32 * triton.cdiv(most_blocks, 32))
        members = table.new_empty(items, capacity // 32, self._bounds.tokens)
        unions = table.new_empty(items), table.new_empty(items, capacity), members, capacity
        order = batch.plan(_page_order, num_pages, self.spec.page_size, self.target)
        self._unite((items, 1), table, table.stride(0), *runs.arguments, *lists, order, *unions)
        return unions

    def _attend_drafts(self, step: StepTensors, unions: Unions, slots: Tensor, decodes: Decodes) -> None:
        spec, tile, programs = self.spec, self.draft_tile, len(decodes.slots) * self.spec.kv_heads
        splits = max(self.ctas_per_sm * self.target.num_sms // programs, 1)
        partial, lses = self._new_splits(step, decodes.num_tokens, splits) if splits > 1 else (None, None)
        launch(
            attend_unions, (programs, splits), self.target,
            step.queries, step.cache, *unions, slots, decodes.width, partial, lses, *step.gate_arguments,
            step.output.tensors, spec.score_scale, spec.value_scale, spec.heads, spec.kv_heads, spec.head_dim,
            spec.page_size, BLOCK, self._bounds.tokens, tile.rows, tile.keys, **step.output.constants,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if partial is not None and lses is not None:
            self._merge_splits(step, partial, lses)
