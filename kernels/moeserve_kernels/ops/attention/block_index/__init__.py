"""Makes the queries and the pooled keys with which an indexer chooses blocks for block-sparse attention."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_index.reference import BlockIndexInputs, BlockIndexSpec
from moeserve_kernels.ops.attention.block_index.triton_index import TritonBlockIndexInputs

__all__ = ["BLOCK_INDEX", "BlockIndexInputs", "BlockIndexSpec"]


def _describe(spec: BlockIndexSpec) -> str:
    return f"{spec.heads}x{spec.dim}, blocks of {spec.block} into {spec.keys.format.name}"


def _probe(inputs: BlockIndexInputs, spec: BlockIndexSpec) -> list[Tensor]:
    """Blocks that span steps, a chunk longer than the ring, and a decode whose drafts are all taken back."""
    target, block, keys, width = inputs.target, spec.block, spec.keys, 1 + spec.drafts
    pages = ScatteredPages((5 * block, 2 * block + width), block * keys.page_rows, target.device)
    steps = (
        pages.batch([], [(2, 0, block - 1), (1, 0, block + 1), (0, 0, 2), (0, 0, 0)], rope_offset=1),
        pages.batch([(2, block - 1 + width), (0, 0)], [(1, block + 1, 5 * block - 1)], width, rope_offset=1),
        pages.batch([(1, 5 * block)], [(2, block, 2 * block)], rope_offset=1),
    )
    rings = torch.full((3, *spec.ring_shape), torch.nan, device=target.device)
    cache = LatentCache.poisoned(pages.num_pages, keys.format, keys.page_rows, target.device)
    rows = (
        probe_rows(target, len(step.positions), (spec.heads + 1) * spec.dim, seed=i)
        for i, step in enumerate(steps)
    )
    queries = [
        inputs(x, rings, cache.pages, step, Runs.of(step)) for x, step in zip(rows, steps, strict=True)
    ]
    closed = pages.batch([], [(1, 0, 5 * block), (2, 0, 2 * block)]).cache_rows[::block] // block
    return [torch.cat(queries).float(), cache.read(closed)]


BLOCK_INDEX = Operation("block index", (TritonBlockIndexInputs,), BlockIndexInputs, _describe, _probe)
