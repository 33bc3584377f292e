# mypy: allow-untyped-defs
"""Block-sparse attention in Triton: each token gathers its own blocks, split-KV when tokens are few.

A program's rows are the query heads of one token that share a key head. Nothing else shares a load, so memory
bandwidth bounds decodes and L2 bandwidth bounds prompts.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttention, BlockAttentionSpec
from moeserve_kernels.ops.attention.common.triton_softmax import finish_softmax
from moeserve_kernels.ops.attention.gqa.triton_attention import AttentionTile, StepTensors, TritonAttention
from moeserve_kernels.ops.attention.gqa.triton_decode import store_split
from moeserve_kernels.ops.attention.gqa.triton_tiles import start_rows, store_heads, take_tile
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch


class TritonBlockAttention(BlockAttention, TritonAttention):
    name = "triton"
    ctas_per_sm = 2

    def __init__(self, spec: BlockAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        rows = max(triton.next_power_of_2(self.spec.sharing), 16)
        self.gather_tile = AttentionTile(rows, *((64, 8) if target.fits_large_tiles else (32, 4)), 3)

    @classmethod
    def refusal(cls, spec: BlockAttentionSpec, target: Target) -> str | None:  # type: ignore[override]
        return TritonAttention.refusal(spec.attention, target)

    def over(
        self, lists: RowLists, slots: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch
    ) -> Activations:
        step = self._begin(qkv, cache, batch, self._new_output(qkv))
        self._gather(step, lists, slots, batch, len(qkv))
        return step.output.rows

    def _gather(
        self, step: StepTensors, lists: RowLists, slots: Tensor, batch: PagedBatch, tokens: int
    ) -> None:
        """Attend for the step's first `tokens`."""
        spec, target, tile, programs = self.spec, self.target, self.gather_tile, tokens * self.spec.kv_heads
        most = 1 if target.deterministic else triton.cdiv((self.top_k + 1) * self.block, tile.keys)
        splits = min(max(self.ctas_per_sm * target.num_sms // programs, 1), most)
        partial, lses = self._new_splits(step, tokens, splits) if splits > 1 else (None, None)
        launch(
            _attend, (programs, splits), target,
            step.queries, step.cache, lists.rows, lists.rows.stride(0), lists.counts, slots, batch.positions,
            batch.cache_rows, partial, lses, *step.gate_arguments, step.output.tensors, spec.score_scale,
            spec.value_scale, spec.heads, spec.kv_heads, spec.head_dim, spec.page_size, self.block, tile.rows,
            tile.keys, **step.output.constants, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if partial is not None and lses is not None:
            self._merge_splits(step, partial, lses)


@triton.jit
def key_starts(
    blocks, keys, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr
):
    """Where each key of a list of `blocks` lies in the cache."""
    rows = blocks * BLOCK + keys % BLOCK
    return (rows // PAGE).to(tl.int64) * (2 * KV_HEADS * PAGE * DIM) + (kv_head * PAGE + rows % PAGE) * DIM


@triton.jit
def store_result(
    state, partial, lses, gates, gate_stride, output, v_scale, tokens, heads, live, HEADS: tl.constexpr,
    GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr,
):  # fmt: skip
    """As one of the grid's splits, or without `partial` as the output."""
    if partial is not None:
        splits = (tokens * HEADS + heads) * tl.num_programs(1) + tl.program_id(1)
        store_split(state, partial, lses, splits, live)
    else:
        mixed, peak, total = state
        factor, _ = finish_softmax(peak, total)
        mixed *= (v_scale * factor)[:, None]
        store_heads(mixed, gates, gate_stride, output, tokens, heads, live, HEADS, GROUP, POWER_OF_TWO)


@triton.jit(do_not_specialize=["lists", "list_stride", "counts", "slots", "positions", "cache_rows"])
def _attend(
    queries, cache, lists, list_stride, counts, slots, positions, cache_rows, partial, lses, gates,
    gate_stride, output, scale, v_scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    SHARING: tl.constexpr = HEADS // KV_HEADS
    HALF_PAGE: tl.constexpr = KV_HEADS * PAGE * DIM
    token, kv_head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    # The append kernel comes between the lists' and this one, so they may be read early.
    listed, own_block = tl.load(counts + token) * BLOCK, tl.load(cache_rows + token) // BLOCK
    length = tl.where(tl.load(slots + token) != 0, listed + (tl.load(positions + token) + 1) % BLOCK, 0)
    size = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * size, length)
    lists += token * list_stride
    pdl_wait(PDL)

    live, channels = tl.arange(0, ROWS) < SHARING, tl.arange(0, DIM)[None, :]
    heads = kv_head * SHARING + tl.arange(0, ROWS)
    q = tl.load(queries + (token * HEADS + heads)[:, None] * DIM + channels, live[:, None], 0.0)
    state = start_rows(ROWS, DIM)
    for first in range(split * size, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        blocks = tl.where(keys < listed, tl.load(lists + keys // BLOCK, keys < listed, 0), own_block)
        tile = cache + key_starts(blocks, keys, kv_head, KV_HEADS, DIM, PAGE, BLOCK)[:, None] + channels
        k, v = (
            tl.load(tile, (keys < end)[:, None], 0.0),
            tl.load(tile + HALF_PAGE, (keys < end)[:, None], 0.0),
        )
        scores = tl.where((keys < end)[None, :], tl.dot(q, k.to(q.dtype).T), -float("inf"))
        state = take_tile(state, scores, v, scale, q.dtype)
    store_result(
        state, partial, lses, gates, gate_stride, output, v_scale, token + tl.zeros_like(heads), heads,
        live, HEADS, GROUP, POWER_OF_TWO,
    )  # fmt: skip
