"""Attention over listed rows, as an operation that a model's layers choose a kernel for."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import probed_tokens
from moeserve_kernels.ops.attention.sparse_mla.fused import GluonSparseAttention, TritonSparseAttention
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseAttention, SparseSpec

PROBED_ROWS, PROBED_WIDTH = 128, 70


def random_cache(
    target: Target, format: CacheFormat, page_rows: int, rows: int, seed: int = 0
) -> LatentCache:
    """Page 0 holds NaN, and at least `rows` rows of normal values follow it."""
    cache = LatentCache.poisoned(1 + -(-rows // page_rows), format, page_rows, target.device)
    filled = torch.arange(page_rows, len(cache.pages) * page_rows, device=target.device)
    cache.write(filled, probe_rows(target, len(filled), format.channels, seed=seed))
    return cache


def _describe(spec: SparseSpec) -> str:
    caches = " and ".join(f"{rows}x{format.channels} {format.name}" for format, rows in spec.caches)
    return f"{spec.heads} heads, " + "paged " * spec.paged + caches + ", sinks" * (spec.sinks is not None)


def _probe_keys(spec: SparseSpec, target: Target, tokens: int) -> Keys:
    generator = torch.Generator().manual_seed(tokens)

    def drawn(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int32).to(target.device)

    def lists(cache: LatentCache) -> Tensor:
        chosen = drawn(-PROBED_ROWS // 4, PROBED_ROWS, tokens, PROBED_WIDTH)
        return torch.where(chosen < 0, -1, chosen + cache.page_rows)

    cache, *more = (random_cache(target, *kind, PROBED_ROWS, seed) for seed, kind in enumerate(spec.caches))
    counts, index, slots = drawn(PROBED_WIDTH // 2, PROBED_WIDTH + 1, tokens), lists(cache), None
    if spec.paged:
        index, slots = drawn(1, len(cache.pages), 3, PROBED_WIDTH), drawn(0, 3, tokens)
    if more:
        return Keys(cache, index, counts, slots, extra_cache=more[0], extra_index=lists(more[0]))
    return Keys(cache, index, counts, slots)


def _probe(attention: SparseAttention, spec: SparseSpec) -> list[Tensor]:
    results = []
    for tokens in probed_tokens(spec.heads, attention.target):
        queries = probe_rows(attention.target, tokens, spec.heads, spec.formats[0].channels, seed=7)
        output = queries.new_empty(tokens, spec.heads, spec.value_dim)
        totals = attention(queries, _probe_keys(spec, attention.target, tokens), output)
        results += [output.float(), totals]
    return results


SPARSE_MLA = Operation(
    "sparse mla", (GluonSparseAttention, TritonSparseAttention), SparseAttention, _describe, _probe
)
