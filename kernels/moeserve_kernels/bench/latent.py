"""Latent attention, dense and sparse, and the indexer, at DeepSeek's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.bench.attention import DECODES, PROMPTS
from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache, plain_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import MLA, Mla
from moeserve_kernels.ops.attention.mla.fused import TritonMla
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA, random_cache
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec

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
)


def mla_cases(selector: Selector) -> Iterator[Case]:
    """V3's whole operation: the append, the products around the latent, and the attention."""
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
        cache = random_cache(target, format, PAGE, sequences * CONTEXT)
        picks = torch.rand(tokens, CONTEXT, device=target.device).topk(listed).indices.sort().values
        rows = (PAGE + torch.arange(tokens, device=target.device)[:, None] // each * CONTEXT + picks).int()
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


def indexer_cases(selector: Selector) -> Iterator[Case]:
    """V3.2's scores and top 2,048, in contexts of 32,000."""
    target, heads, length = selector.target, 64, 32000
    for format in (plain_format(torch.bfloat16, 128), FORMATS["index-fp8"]):
        choose = selector.build(INDEXER, IndexerSpec(heads, format, PAGE, 1, 2048, 163840))
        for name, count, start in (
            ("decode 1", 1, None),
            ("decode 64", 64, None),
            ("prefill 4,096", 1, length - 4096),
        ):
            batch, rows = _batch([length] * count, start, target.device)
            tokens, nbytes = len(batch.positions), count * length * format.row_bytes
            inputs = (
                probe_rows(target, tokens, heads * format.channels),
                probe_rows(target, tokens, heads).float(),
            )
            copies = _copies(
                random_cache(target, format, PAGE, rows), rotations(nbytes) if start is None else 1
            )
            calls = [partial(choose, *inputs, pages, batch, Runs.of(batch).slots) for pages in copies]
            yield Case(
                f"{name}, {format.name}",
                choose.name,
                calls,
                nbytes,
                2 * heads * format.channels * _pairs(batch),
            )


def _batch(lengths: Sequence[int], start: int | None, device: torch.device) -> tuple[PagedBatch, int]:
    """Decodes, or chunks from `start` on, and the rows of cache that they need."""
    pages, slots = ScatteredPages(lengths, PAGE, device), list(enumerate(lengths, start=1))
    if start is None:
        return pages.batch(decodes=slots), pages.num_pages * PAGE
    return pages.batch(chunks=[(slot, start, end) for slot, end in slots]), pages.num_pages * PAGE


def _pairs(batch: PagedBatch) -> int:
    return int((batch.positions + 1).sum())


def _copies(cache: LatentCache, count: int) -> list[Tensor]:
    return [cache.pages.clone() for _ in range(count)]
