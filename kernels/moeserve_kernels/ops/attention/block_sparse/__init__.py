"""Grouped-query attention in which each token sees only the blocks of the cache that an indexer chose."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_sparse.hopper_blocks import HopperBlockAttention
from moeserve_kernels.ops.attention.block_sparse.reference import BlockAttention, BlockAttentionSpec
from moeserve_kernels.ops.attention.block_sparse.triton_blocks import TritonBlockAttention
from moeserve_kernels.ops.attention.gqa import ATTENTION, filled_cache, probe_context
from moeserve_kernels.ops.attention.indexer.reference import best_in_order
from moeserve_kernels.ops.attention.mla.reference import RowLists

__all__ = ["BLOCK_ATTENTION", "BlockAttention", "BlockAttentionSpec"]


def _describe(spec: BlockAttentionSpec) -> str:
    return f"{ATTENTION.describe(spec.attention)}, {spec.top_k} blocks of {spec.block}"


def random_lists(spec: BlockAttentionSpec, batch: PagedBatch, slots: Tensor, alike: float = 0.0) -> RowLists:
    """Stands in for an indexer. `alike` is the part of a block's score that all tokens share, from 0 to 1."""
    in_a_page, device = spec.attention.page_size // spec.block, slots.device
    blocks = torch.arange(batch.page_table.shape[1] * in_a_page, device=device)
    scores = torch.rand(
        len(slots) + 1, len(blocks), generator=torch.Generator(device).manual_seed(0), device=device
    )
    closed = blocks < ((batch.positions + 1) // spec.block * (slots != 0))[:, None]
    chosen = best_in_order(scores[1:].lerp(scores[:1], alike), closed, spec.top_k)
    rows = batch.page_table[slots[:, None], chosen // in_a_page] * in_a_page + chosen % in_a_page
    return RowLists(torch.where(chosen < 0, -1, rows), (chosen >= 0).sum(dim=1).int())


def probe_at(attention: BlockAttention, spec: BlockAttentionSpec, length: int) -> list[Tensor]:
    """Chunks at the end of `length` tokens and at a sequence's start, and steps of many decodes and few."""
    target, dense, results = attention.target, spec.attention, []
    pages = ScatteredPages((length, 7), dense.page_size, target.device)
    start = max(length - 25, 0)
    cache = filled_cache(attention, pages, (start, 0))
    padding = [(0, 0)] * (target.num_sms // dense.kv_heads + 1)
    steps = [
        pages.batch(padding * 2, [(1, start, length - 2), (2, 0, 6), (0, 0, 2), (0, 0, 0)]),
        pages.batch([(1, length - 1), (2, 7), *padding[: len(padding) // 2]]),
        pages.batch([(1, length)]),
    ]
    if spec.drafts:  # with their keys split among SMs, and whole
        steps += [
            pages.batch([(1, length), (2, 7), *padding[:count]], width=2)
            for count in (len(padding) // 3, None)
        ]
    for seed, step in enumerate(steps):
        qkv, slots = probe_rows(target, len(step.positions), dense.channels, seed=seed), Runs.of(step).slots
        results.append(as_seen(attention.over(random_lists(spec, step, slots), slots, qkv, cache, step)))
    return results


def _probe(attention: BlockAttention, spec: BlockAttentionSpec) -> list[Tensor]:
    return probe_at(attention, spec, min(probe_context(spec.attention, attention.target), spec.max_positions))


BLOCK_ATTENTION = Operation(
    "block attention", (HopperBlockAttention, TritonBlockAttention), BlockAttention, _describe, _probe
)
