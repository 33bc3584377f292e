# mypy: allow-untyped-defs
"""Attention over chosen blocks in Triton. The query heads that share a key head are one tile's rows."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttention, BlockAttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_append import append
from moeserve_kernels.ops.attention.gqa.triton_attention import TritonAttention
from moeserve_kernels.ops.attention.gqa.triton_tiles import NO_SCORE, start_softmax
from moeserve_kernels.ops.attention.mla.reference import RowLists
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

MOST_SPLITS = 16
CTAS_PER_SM = 2


class TritonBlockAttention(BlockAttention):
    name = "triton"
    capturable = True

    def __init__(self, spec: BlockAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._norms = torch.stack(self.spec.qk_norms) if self.spec.qk_norms else None

    @classmethod
    def refusal(cls, spec: BlockAttentionSpec, target: Target) -> str | None:  # type: ignore[override]
        return TritonAttention.refusal(spec.attention, target)

    def over(self, lists: RowLists, slots: Tensor, qkv: Tensor, cache: Tensor, batch: PagedBatch) -> Tensor:
        spec, target, tokens = self.spec, self.target, len(qkv)
        queries = append(qkv, 0, cache, batch, spec, self._norms, target)
        output, programs = torch.empty_like(queries), tokens * spec.kv_heads
        room = CTAS_PER_SM * target.num_sms // programs
        splits = 1 if target.deterministic else min(max(room, 1), MOST_SPLITS)
        results, log_totals = output, None
        if splits > 1:
            results = torch.empty(tokens, spec.heads, splits, spec.head_dim, device=qkv.device)
            log_totals = results.new_empty(tokens, spec.heads, splits)
        k_scale, v_scale = spec.kv_scales or (1.0, 1.0)
        launch(
            _attend, (programs, splits), target,
            queries, cache, lists.rows, lists.rows.stride(0), lists.counts, slots, batch.positions,
            batch.cache_rows, results, log_totals, spec.scale * k_scale * math.log2(math.e), v_scale,
            spec.heads, spec.kv_heads, spec.head_dim, spec.page_size, self.block,
            ROWS=max(triton.next_power_of_2(spec.heads // spec.kv_heads), 16),
            KEYS=64 if target.shared_memory > 200_000 else 32, num_stages=3,
        )  # fmt: skip
        if splits > 1:
            launch(
                _merge, (tokens * spec.heads,), target, results, log_totals, splits, output, spec.head_dim,
                MOST_SPLITS,
            )  # fmt: skip
        return output


@triton.jit(do_not_specialize=["lists", "list_stride", "counts", "slots", "positions", "cache_rows"])
def _attend(
    queries, cache, lists, list_stride, counts, slots, positions, cache_rows, results, log_totals, scale,
    v_scale, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    SHARING: tl.constexpr = HEADS // KV_HEADS
    HALF_PAGE: tl.constexpr = KV_HEADS * PAGE * DIM
    token, kv_head = tl.program_id(0).to(tl.int64) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    pdl_wait(PDL)
    listed, own_block = tl.load(counts + token) * BLOCK, tl.load(cache_rows + token) // BLOCK
    length = tl.where(tl.load(slots + token) != 0, listed + (tl.load(positions + token) + 1) % BLOCK, 0)
    size = tl.cdiv(length, splits * KEYS) * KEYS
    end = tl.minimum((split + 1) * size, length)

    live, channels = tl.arange(0, ROWS) < SHARING, tl.arange(0, DIM)[None, :]
    heads = token * HEADS + kv_head * SHARING + tl.arange(0, ROWS)
    q = tl.load(queries + heads[:, None] * DIM + channels, live[:, None], 0.0)
    mixed, total, peak = start_softmax(ROWS, DIM)
    for first in range(split * size, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        blocks = tl.load(lists + token * list_stride + keys // BLOCK, keys < listed, 0)
        rows = tl.where(keys < listed, blocks, own_block) * BLOCK + keys % BLOCK
        starts = (rows // PAGE).to(tl.int64) * (2 * HALF_PAGE) + (kv_head * PAGE + rows % PAGE) * DIM
        tile = cache + starts[:, None] + channels
        k = tl.load(tile, (keys < end)[:, None], 0.0).to(tl.bfloat16)
        v = tl.load(tile + HALF_PAGE, (keys < end)[:, None], 0.0).to(tl.bfloat16)
        scores = tl.where((keys < end)[None, :], tl.dot(q, k.T) * scale, -float("inf"))
        earlier_peak, peak = peak, tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - peak[:, None]), tl.exp2(earlier_peak - peak)
        total = total * fade + tl.sum(weights, axis=1)
        mixed = tl.dot(weights.to(tl.bfloat16), v, mixed * fade[:, None])
    total, places = tl.maximum(total, 1e-30), heads * splits + split
    mixed *= (v_scale / total)[:, None]
    tl.store(results + places[:, None] * DIM + channels, mixed.to(results.dtype.element_ty), live[:, None])
    if log_totals is not None:
        tl.store(log_totals + places, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(results, log_totals, splits, output, DIM: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr):
    head, indices, channels = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS)[:, None], tl.arange(0, DIM)
    pdl_wait(PDL)
    scores = tl.load(log_totals + head * splits + indices, indices < splits, NO_SCORE)
    parts = tl.load(results + (head * splits + indices) * DIM + channels[None, :], indices < splits, 0.0)
    weights = tl.exp2(scores - tl.max(scores))
    tl.store(
        output + head * DIM + channels, (tl.sum(parts * weights, axis=0) / tl.sum(weights)).to(tl.bfloat16)
    )
