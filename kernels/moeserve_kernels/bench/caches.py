"""Steps and filled caches for the benchmarks of latent attention."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.sparse_mla import random_cache

PAGE = 64
CONTEXT = 8192  # that a sparse query lists its rows from
LAYERS = 8  # calls in a row of the brief operations, whose inputs are in L2 in a model too


def step_of(
    lengths: Sequence[int], start: int | None, device: torch.device, width: int = 1
) -> tuple[PagedBatch, int]:
    """Decodes of `width` tokens, or chunks from `start` on, and the rows of cache that they need."""
    pages, slots = ScatteredPages(lengths, PAGE, device), list(enumerate(lengths, start=1))
    if start is None:
        return pages.batch(decodes=slots, width=width), pages.num_pages * PAGE
    return pages.batch(chunks=[(slot, start, end) for slot, end in slots]), pages.num_pages * PAGE


def tiled_cache(target: Target, format: CacheFormat, page_rows: int, pages: int) -> LatentCache:
    """Random pages, which repeat every 1,024 since the reference writer takes many times their memory."""
    distinct = random_cache(target, format, page_rows, min(pages, 1024) * page_rows).pages[1:]
    return LatentCache(distinct.repeat(-(-pages // len(distinct)), 1)[:pages], format, page_rows)


def copies_of(cache: LatentCache, count: int) -> list[Tensor]:
    return [cache.pages, *(cache.pages.clone() for _ in range(count - 1))]
