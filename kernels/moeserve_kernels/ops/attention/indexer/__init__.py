"""Chooses the cached entries that each token of a sparse attention layer sees."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.common.planner import count_differences
from moeserve_kernels.ops.attention.indexer.fused import CudaIndexer, HopperIndexer, TritonIndexer
from moeserve_kernels.ops.attention.indexer.reference import Indexer, IndexerSpec, TopK

__all__ = ["INDEXER", "Indexer", "IndexerSpec", "TopK"]


def _describe(spec: IndexerSpec) -> str:
    keys = f"{spec.heads}x{spec.format.channels} {spec.format.name}, 1 in {spec.ratio}"
    features = {
        "fp8 queries": spec.query_format,
        "names blocks": spec.names_blocks,
        "narrowed": spec.narrowed,
    }
    return ", ".join((keys, f"top {spec.top_k}", *(name for name, value in features.items() if value)))


def _whole_numbers(target: Target, *shape: int, seed: int) -> Tensor:
    """With 7 at most in every row, FP8 holds them and their scores are exact, so ties are ties everywhere."""
    x = (2 * probe_rows(target, *shape, seed=seed)).round().clamp(-7, 7)
    x[..., 0] = 7
    return x


def probe_at(indexer: Indexer, spec: IndexerSpec, length: int) -> list[Tensor]:
    """The choices of a few decodes, drafts and short chunks, in sequences of up to `length` tokens."""
    target, short = indexer.target, length // 8 + 3
    pages = ScatteredPages((length, short, length), spec.page_rows * spec.ratio, target.device)
    padding = [(0, 0)] * 2 * target.num_sms  # enough rows to reach the top-k for many
    chunks = [(2, short - 3, short), (1, length - 4, length)]
    cache = LatentCache.poisoned(pages.num_pages, spec.format, spec.page_rows, target.device)
    rows, channels = torch.arange(spec.page_rows, pages.num_pages * spec.page_rows), spec.format.channels
    cache.write(rows.to(target.device), _whole_numbers(target, len(rows), channels, seed=0))
    results = []
    for batch in (
        pages.batch([(3, length), *padding], chunks),
        pages.batch([(1, length), (2, short)], width=2),
    ):
        queries = _whole_numbers(target, len(batch.positions), spec.heads, channels, seed=1).flatten(1)
        weights = _whole_numbers(target, len(batch.positions), spec.heads, seed=2).float()
        blocks = _newest_blocks(batch, spec) if spec.narrowed else None
        lists, named = indexer(queries, weights, cache.pages, batch, Runs.of(batch).slots, blocks)
        results += [result.float() for result in (*lists, named) if result is not None]
    return results


def _newest_blocks(batch: PagedBatch, spec: IndexerSpec) -> Tensor:
    count = -(-((batch.positions[:, None] + 1) // spec.ratio) // spec.block)
    blocks = (count - spec.top_blocks).clamp(min=0) + torch.arange(spec.top_blocks, device=count.device)
    return torch.where(blocks < count, blocks, -1).int()


def _probe(indexer: Indexer, spec: IndexerSpec) -> list[Tensor]:
    entries = max(spec.top_k, spec.top_blocks * spec.block)
    return probe_at(indexer, spec, min(entries * spec.ratio * 3 // 2 + 5, spec.max_positions))


INDEXER = Operation(
    "indexer", (HopperIndexer, CudaIndexer, TritonIndexer), Indexer, _describe, _probe, count_differences
)
