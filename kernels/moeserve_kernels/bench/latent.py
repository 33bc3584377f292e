"""Latent attention, dense and sparse, and the indexer, at DeepSeek's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moeserve_kernels.bench.attention import DECODES, PROMPTS
from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format, in_format
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat, LatentCache, plain_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import MLA, Mla
from moeserve_kernels.ops.attention.mla.fused import TritonMla
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA, random_cache
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec
from moeserve_kernels.ops.attention.window import WINDOW_ATTENTION, WindowCaches, WindowSpec, spread_entries
from moeserve_kernels.ops.attention.window.reference import WindowPlanner
from moeserve_kernels.ops.attention.window.synthetic import window_spec

PAGE = 64
CONTEXT = 8192  # that a sparse query lists its rows from
# A format, heads, rows listed, sequences, and queries of each.
LISTS = (
    ("v3.2", 128, 2048, 128, 2),
    ("bf16", 128, 2048, 128, 2),
    ("v3.2-nvfp4", 128, 2048, 128, 2),
    ("v3.2", 128, 2048, 1, 1),
    ("bf16", 128, 2048, 1, 4096),
    ("v3.2", 128, 2048, 1, 4096),
    ("bf16-512", 64, 640, 128, 2),
    ("v4", 64, 640, 128, 2),
    ("v4.1", 64, 640, 128, 2),
    ("v3.2", 16, 2048, 128, 2),
    ("v3.2", 16, 2048, 1, 1),
)
WINDOWS: dict[str, dict[str, Any]] = {
    "v4": {"entries": "v4", "window": "v4", "ratio": 4, "query_eps": 1e-6},
    "v4.1": {"entries": "v4.1-fp4", "window": "v4.1"},
    "v4.1, 16 heads": {"entries": "v4.1-fp4", "window": "v4.1", "heads": 16},
}
WINDOW_DECODES = (1, 8, 32, 256)
V32_INDEXER = IndexerSpec(64, FORMATS["index-fp8"], PAGE, 1, 2048, 163840, fp8_queries=True)
INDEXERS = {
    "v3.2": V32_INDEXER,
    "v3.2 in bf16": replace(V32_INDEXER, format=plain_format(torch.bfloat16, 128)),
    "v4": replace(V32_INDEXER, page_rows=PAGE // 4, ratio=4, top_k=512),
    "v4.1": replace(V32_INDEXER, heads=32, top_k=512),
    "qwen4": IndexerSpec(4, FORMATS["index-fp8"], PAGE // 4, 4, 512, 163840),
}


def mla_cases(selector: Selector) -> Iterator[Case]:
    """V3's whole operation: the append, the GEMMs around the latent, and the attention."""
    spec = mla_spec(selector.target, positions=32768, page_size=PAGE, output_format=Fp8Format())
    mla = selector.build(MLA, spec)
    for name, lengths in DECODES.items():
        yield _mla_case(f"decode {name}", mla, lengths, None)
    if isinstance(mla, TritonMla):
        for count, length in ((256, 1150), (16, 10000), (128, 8192)):
            yield _attention_alone(mla, count, length)
    for name, (count, start, end) in PROMPTS.items():
        yield _mla_case(f"prefill {name}", mla, [end] * count, start)
    yield _mla_case(
        "decode 256 x 1,150, FP8 cache", selector.build(MLA, replace(spec, kv_scale=1.0)), [1150] * 256, None
    )
    fixed = Selector(replace(selector.target, deterministic=True)).build(MLA, spec)
    for name in ("1 x 1,150", "256 x 1,150", "1 x 32,000"):
        yield _mla_case(f"deterministic decode {name}", fixed, DECODES[name], None)
    for name, (count, start, end) in PROMPTS.items():
        yield _mla_case(f"deterministic prefill {name}", fixed, [end] * count, start)


def _mla_case(name: str, mla: Mla, lengths: Sequence[int], start: int | None) -> Case:
    """Operations are counted for the cheaper form: absorbed in decode, and expanded in prefill."""
    spec, target, format = mla.spec, mla.target, mla.cache_format
    batch, rows = _batch(lengths, start, target.device)
    queries = probe_rows(target, len(batch.positions), spec.heads * (spec.key_dim + spec.rope.dims))
    latents = probe_rows(target, len(batch.positions), format.channels)
    nbytes = sum(lengths) * format.row_bytes + spec.expansion.nbytes
    copies = _copies(random_cache(target, format, PAGE, rows), rotations(nbytes) if start is None else 1)
    layers = (type(mla)(replace(spec, expansion=spec.expansion.clone()), target) for _ in copies)
    calls = [
        partial(layer, queries, latents, pages, batch) for layer, pages in zip(layers, copies, strict=True)
    ]
    width = 2 * spec.rank if start is None else spec.key_dim + spec.value_dim
    return Case(name, mla.name, calls, nbytes, 2 * spec.heads * (width + spec.rope.dims) * _pairs(batch))


def _attention_alone(mla: TritonMla, count: int, length: int) -> Case:
    """On queries that are absorbed already, which is what attention libraries publish."""
    spec, target, format = mla.spec, mla.target, mla.cache_format
    batch, rows = _batch([length] * count, None, target.device)
    assert batch.decodes
    cache, nbytes = random_cache(target, format, PAGE, rows), count * length * format.row_bytes
    keys = Keys(cache, batch.page_table, batch.decodes.lengths, batch.decodes.slots)
    queries = probe_rows(target, count, spec.heads, format.channels)
    results = queries.new_empty(count, spec.heads, spec.rank), queries[..., 0].float()
    calls = [
        partial(
            mla.attender,
            queries,
            replace(keys, cache=replace(cache, pages=pages)),
            spec.scale,
            *results,
            target,
        )
        for pages in _copies(cache, rotations(nbytes))
    ]
    flops = 2 * spec.heads * (format.channels + spec.rank) * count * length
    return Case(f"decode {count} x {length:,}, attention alone", mla.name, calls, nbytes, flops)


def sparse_mla_cases(selector: Selector) -> Iterator[Case]:
    target = selector.target
    for name, heads, listed, sequences, each in LISTS:
        tokens, format = sequences * each, FORMATS[name]
        attend = selector.build(SPARSE_MLA, SparseSpec(heads, 512, 0.1, ((format, PAGE),)))
        cache = _tiled_cache(target, format, PAGE, 1 + sequences * CONTEXT // PAGE)
        topk_ids = torch.rand(tokens, CONTEXT, device=target.device).topk(listed).indices.sort().values
        rows = (PAGE + torch.arange(tokens, device=target.device)[:, None] // each * CONTEXT + topk_ids).int()
        counts, queries = (
            torch.full_like(rows[:, 0], listed),
            probe_rows(target, tokens, heads, format.channels),
        )
        nbytes = len(rows.unique()) * format.row_bytes + queries.nbytes
        output = queries.new_empty(tokens, heads, 512)
        calls = [
            partial(attend, queries, Keys(replace(cache, pages=pages), rows, counts), output)
            for pages in _copies(cache, rotations(nbytes))
        ]
        title = f"{name}, {heads} heads, {listed:,} rows, {sequences} x {each:,} queries"
        yield Case(title, attend.name, calls, nbytes, 2 * tokens * heads * listed * (format.channels + 512))


def window_cases(selector: Selector) -> Iterator[Case]:
    """V4's and V4.1's attention, with the RoPE on either side and the FP8 cast, in contexts of 8,192."""
    target = selector.target
    for model, options in WINDOWS.items():
        spec = window_spec(target, **options, ring=128, positions=CONTEXT + 1, page_size=PAGE)
        attend, (window, ring) = selector.build(WINDOW_ATTENTION, spec), spec.core.caches[1]
        for name, count, start in (
            *((f"decode {n}", n, None) for n in WINDOW_DECODES),
            ("prefill 8,192", 1, 0),
        ):
            batch, rows = _batch([CONTEXT] * count, start, target.device)
            format, page_rows = spec.core.caches[0]
            cache = _tiled_cache(target, format, page_rows, rows // PAGE)
            plan, keys = (
                WindowPlanner(WindowSpec(ring, ring), target)(batch),
                spread_entries(cache, spec, batch, 512),
            )
            caches = WindowCaches.of(random_cache(target, window, ring, count * ring).pages, ring, batch)
            if caches.scratch is not None:
                LatentCache(caches.scratch, window, ring).write(
                    plan.scratch_rows, probe_rows(target, CONTEXT, 512)
                )
            queries = probe_rows(target, len(batch.positions), spec.core.heads * 512)
            nbytes = count * (512 * format.row_bytes + ring * window.row_bytes) + 1.5 * queries.nbytes
            calls = [
                partial(
                    attend,
                    queries,
                    caches,
                    plan,
                    replace(keys, cache=replace(cache, pages=pages)),
                    batch,
                    True,
                )
                for pages in _copies(cache, rotations(max(nbytes, cache.pages.nbytes / 4)))
            ]
            pairs = int((keys.index >= 0).sum() + (plan.lists.rows >= 0).sum())
            yield Case(f"{model}, {name}", attend.name, calls, nbytes, 4 * spec.core.heads * 512 * pairs)


def indexer_cases(selector: Selector) -> Iterator[Case]:
    """Scores and top-k, in contexts of 32,000 tokens."""
    target, length = selector.target, 32000
    for model, spec in INDEXERS.items():
        choose, format = selector.build(INDEXER, spec), spec.format
        for name, count, start in (
            ("decode 1", 1, None),
            ("decode 64", 64, None),
            ("prefill 4,096", 1, length - 4096),
        ):
            batch, rows = _batch([length] * count, start, target.device)
            tokens, nbytes = len(batch.positions), count * length // spec.ratio * format.row_bytes
            queries = in_format(probe_rows(target, tokens, spec.heads * format.channels), choose.input_format)
            weights, slots = probe_rows(target, tokens, spec.heads).float(), Runs.of(batch).slots
            cache = _tiled_cache(target, format, spec.page_rows, rows // PAGE)
            calls = [
                partial(choose, queries, weights, pages, batch, slots)
                for pages in _copies(cache, rotations(nbytes) if start is None else 1)
            ]
            flops = 2 * spec.heads * format.channels * _pairs(batch) / spec.ratio
            yield Case(f"{model}, {name}", choose.name, calls, nbytes, flops, choose.input_format is not None)


def _batch(lengths: Sequence[int], start: int | None, device: torch.device) -> tuple[PagedBatch, int]:
    """Decodes, or chunks from `start` on, and the rows of cache that they need."""
    pages, slots = ScatteredPages(lengths, PAGE, device), list(enumerate(lengths, start=1))
    if start is None:
        return pages.batch(decodes=slots), pages.num_pages * PAGE
    return pages.batch(chunks=[(slot, start, end) for slot, end in slots]), pages.num_pages * PAGE


def _tiled_cache(target: Target, format: CacheFormat, page_rows: int, pages: int) -> LatentCache:
    """Random pages, which repeat every 1,024 since the reference writer takes many times their memory."""
    distinct = random_cache(target, format, page_rows, min(pages, 1024) * page_rows).pages[1:]
    return LatentCache(distinct.repeat(-(-pages // len(distinct)), 1)[:pages], format, page_rows)


def _pairs(batch: PagedBatch) -> int:
    return int((batch.positions + 1).sum())


def _copies(cache: LatentCache, count: int) -> list[Tensor]:
    return [cache.pages.clone() for _ in range(count)]
