"""Grouped-query attention in which each token sees only the blocks of the cache that an indexer chose."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttention, BlockAttentionSpec
from moeserve_kernels.ops.attention.block_sparse.triton_blocks import TritonBlockAttention
from moeserve_kernels.ops.attention.gqa import ATTENTION
from moeserve_kernels.ops.attention.mla.reference import RowLists

__all__ = ["BLOCK_ATTENTION", "BlockAttention", "BlockAttentionSpec"]


def _describe(spec: BlockAttentionSpec) -> str:
    return f"{ATTENTION.describe(spec.attention)}, {spec.top_k} blocks of {spec.block}"


def spread_lists(spec: BlockAttentionSpec, batch: PagedBatch, slots: Tensor) -> RowLists:
    """Stands in for an indexer: as many blocks as a token may have, spread evenly over its context."""
    closed = ((batch.positions + 1) // spec.block * (slots != 0))[:, None]
    counts, places = closed.clamp(max=spec.top_k), torch.arange(spec.top_k, device=slots.device)
    chosen = torch.where(places < counts, places * closed // counts.clamp(min=1), 0)
    in_a_page = spec.attention.page_size // spec.block
    rows = batch.page_table[slots[:, None], chosen // in_a_page] * in_a_page + chosen % in_a_page
    return RowLists(torch.where(places < counts, rows, -1).int(), counts[:, 0].int())


def probe_at(attention: BlockAttention, spec: BlockAttentionSpec, length: int) -> list[Tensor]:
    """A step of many tokens and one of few, at the end of `length` tokens and at a sequence's start."""
    target, dense = attention.target, spec.attention
    pages = ScatteredPages((length, 6), dense.page_size, target.device)
    cache = torch.full((pages.num_pages, *dense.page_shape), torch.nan, device=target.device)
    rows = pages.batch(chunks=[(1, 0, length - 1)]).cache_rows
    earlier = probe_rows(target, len(rows), 2, dense.kv_heads, dense.head_dim, seed=2)
    cache[rows // dense.page_size, :, :, rows % dense.page_size] = earlier.float()
    cache, results = cache.to(attention.cache_dtype), []
    padding = [(0, 0)] * target.num_sms
    for step in pages.batch(padding, [(1, length - 3, length - 1), (2, 0, 5)]), pages.batch([(1, length)]):
        qkv = probe_rows(target, len(step.positions), (dense.heads + 2 * dense.kv_heads) * dense.head_dim)
        slots = Runs.of(step).slots
        results.append(attention.over(spread_lists(spec, step, slots), slots, qkv, cache, step).float())
    return results


def _probe(attention: BlockAttention, spec: BlockAttentionSpec) -> list[Tensor]:
    rope = spec.attention.rope
    return probe_at(attention, spec, min(203, len(rope.table)) if rope else 203)


BLOCK_ATTENTION = Operation("block attention", (TritonBlockAttention,), BlockAttention, _describe, _probe)
