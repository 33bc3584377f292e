"""Multi-head latent attention, with the latent's norm, RoPE and cache append."""

from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.mla.fused import GluonMla, TritonMla
from moeserve_kernels.ops.attention.mla.mqa_decode import probed_tokens
from moeserve_kernels.ops.attention.mla.reference import Mla, MlaSpec, RowLists

__all__ = ["MLA", "Mla", "MlaSpec", "RowLists"]

LONG_CONTEXT = 4500  # long enough to be split among many programs


def _describe(spec: MlaSpec) -> str:
    features = {
        "fp8 cache": spec.kv_scale,
        f"top {spec.selected}": spec.selected,
        f"to {spec.output_format}": spec.output_format,
    }
    shape = f"{spec.heads}x{spec.key_dim}+{spec.rope.dims}/{spec.value_dim} of rank {spec.rank}"
    return ", ".join((shape, *(name for name, value in features.items() if value)))


def _probe(mla: Mla, spec: MlaSpec) -> list[Tensor]:
    """Sequences 1 and 2 start empty. Sequence 3 has a long context of random rows."""
    target, positions = mla.target, len(spec.rope.table) - 1
    middling, long = min(300, positions), min(LONG_CONTEXT, positions)
    short = middling // 10 + 2
    pages = ScatteredPages((middling, short, long), spec.page_size, target.device)
    cache = LatentCache.poisoned(pages.num_pages, mla.cache_format, spec.page_size, target.device)
    batch = partial(pages.batch, rope_offset=1)
    earlier = batch(chunks=[(3, 0, long - 3)]).cache_rows
    cache.write(
        earlier, probe_rows(target, len(earlier), mla.cache_format.channels, seed=30) / mla.cache_scale
    )
    padding = [(0, 0, 1)] * target.num_sms * bool(spec.selected)  # enough tokens to widen the cache for
    steps = [
        batch(chunks=[(1, 0, middling - short), (2, 0, short - 2)]),
        batch(
            decodes=[(2, short - 1)],
            chunks=[(1, middling - short, middling - 1), (3, long - 3, long - 1), *padding],
        ),
        batch(decodes=[(1, middling), (2, short), (0, 0), (3, long)]),
    ]
    if spec.selected:
        counts = probed_tokens(spec.heads, target)
        steps += [batch(decodes=[(3, long), *[(0, 0)] * (tokens - 1)]) for tokens in counts]
    results = []
    for i, step in enumerate(steps):
        tokens = len(step.positions)
        queries = probe_rows(target, tokens, spec.heads * (spec.key_dim + spec.rope.dims), seed=i)
        latents = probe_rows(target, tokens, spec.rank + spec.rope.dims, seed=10 + i)
        rows = _newest_rows(step, spec) if spec.selected else None
        results.append(as_seen(mla(queries, latents, cache.pages, step, rows)))
        if step.decodes and step.chunks:  # the next step sees these rows instead
            mla.append(probe_rows(target, *latents.shape, seed=20), cache.pages, step)
    return results


def _newest_rows(batch: PagedBatch, spec: MlaSpec) -> RowLists:
    slots, size = Runs.of(batch).slots[:, None], spec.page_size
    earlier = batch.positions[:, None] - torch.arange(spec.selected, device=slots.device)
    rows = batch.page_table[slots, earlier.clamp(min=0) // size] * size + earlier % size
    seen = (earlier >= 0) & (slots != 0)
    return RowLists(torch.where(seen, rows, -1).int(), seen.sum(dim=1).int())


MLA = Operation("mla", (GluonMla, TritonMla), Mla, _describe, _probe)
