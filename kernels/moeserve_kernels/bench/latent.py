"""Latent attention, dense and sparse, and the indexer, at DeepSeek's shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from moeserve_kernels.bench.attention import DECODES, PROMPTS
from moeserve_kernels.bench.caches import CONTEXT, LAYERS, PAGE, copies_of, step_of, tiled_cache
from moeserve_kernels.bench.case import Case, rotations, tokens_label
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format, in_format
from moeserve_kernels.formats.latent_cache import FORMATS, plain_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.indexer import INDEXER, IndexerSpec
from moeserve_kernels.ops.attention.mla import MLA, Mla, RowLists
from moeserve_kernels.ops.attention.mla.fused import TritonMla
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.synthetic import mla_spec, random_rope
from moeserve_kernels.ops.attention.rotary import APPLY_ROPE, CACHE_WRITER, ApplyRopeSpec, CacheWriterSpec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec

# A format, heads, rows listed, sequences, and queries of each.
LISTS = (
    ("v3.2", 128, 2048, 128, 2),
    ("bf16", 128, 2048, 128, 2),
    ("v3.2-nvfp4", 128, 2048, 128, 2),
    ("v3.2", 128, 2048, 1, 1),
    ("v3.2", 128, 2048, 32, 1),
    ("bf16", 128, 2048, 1, 4096),
    ("v3.2", 128, 2048, 1, 4096),
    ("bf16-512", 64, 640, 128, 2),
    ("v4", 64, 640, 128, 2),
    ("v4.1", 64, 640, 128, 2),
    ("v3.2", 16, 2048, 128, 2),
    ("v3.2", 16, 2048, 32, 1),
    ("v3.2", 16, 2048, 1, 1),
)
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
    sparse = selector.build(MLA, replace(spec, kv_scale=1.0, selected=2048))
    yield _mla_case("v3.2, decode 1 x 10,000", sparse, [10000], None)
    yield _mla_case("v3.2, decode 16 x 10,000", sparse, [10000] * 16, None)
    yield _mla_case("v3.2, prefill 4,096 after 28,672", sparse, [32768], 28672)
    fixed = Selector(replace(selector.target, deterministic=True)).build(MLA, spec)
    for name in ("1 x 1,150", "256 x 1,150", "1 x 32,000"):
        yield _mla_case(f"deterministic decode {name}", fixed, DECODES[name], None)
    for name, (count, start, end) in PROMPTS.items():
        yield _mla_case(f"deterministic prefill {name}", fixed, [end] * count, start)


def _mla_case(name: str, mla: Mla, lengths: Sequence[int], start: int | None) -> Case:
    """Operations are counted for the cheaper form: expanded in dense prefill, and else absorbed."""
    spec, target, format = mla.spec, mla.target, mla.cache_format
    batch, rows = step_of(lengths, start, target.device)
    queries = probe_rows(target, len(batch.positions), spec.heads * (spec.key_dim + spec.rope.dims))
    latents = probe_rows(target, len(batch.positions), format.channels)
    lists = _drawn_lists(batch, spec.selected) if spec.selected else None
    read, pairs = (len(lists.rows.unique()), lists.rows.numel()) if lists else (sum(lengths), _pairs(batch))
    nbytes = read * format.row_bytes + spec.expansion.nbytes
    cache = tiled_cache(target, format, PAGE, rows // PAGE)
    copies = copies_of(cache, rotations(nbytes) if start is None else 1)
    layers = (type(mla)(replace(spec, expansion=spec.expansion.clone()), target) for _ in copies)
    calls = [
        partial(layer, queries, latents, pages, batch, lists)
        for layer, pages in zip(layers, copies, strict=True)
    ]
    width = 2 * spec.rank if start is None or lists else spec.key_dim + spec.value_dim
    return Case(name, mla.name, calls, nbytes, 2 * spec.heads * (width + spec.rope.dims) * pairs)


def _drawn_lists(batch: PagedBatch, count: int) -> RowLists:
    """A random row from each of `count` equal stretches of every token's context."""
    slots, device = Runs.of(batch).slots[:, None], batch.positions.device
    shares = (torch.arange(count, device=device) + torch.rand(len(slots), count, device=device)) / count
    chosen = (shares * batch.positions[:, None]).int()
    rows = batch.page_table[slots, chosen // PAGE] * PAGE + chosen % PAGE
    return RowLists(rows, torch.full_like(batch.positions, count))


def _attention_alone(mla: TritonMla, count: int, length: int) -> Case:
    """On queries that are absorbed already, which is what attention libraries publish."""
    spec, target, format = mla.spec, mla.target, mla.cache_format
    batch, rows = step_of([length] * count, None, target.device)
    assert batch.decodes
    cache, nbytes = tiled_cache(target, format, PAGE, rows // PAGE), count * length * format.row_bytes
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
        for pages in copies_of(cache, rotations(nbytes))
    ]
    flops = 2 * spec.heads * (format.channels + spec.rank) * count * length
    return Case(f"decode {count} x {length:,}, attention alone", mla.name, calls, nbytes, flops)


def sparse_mla_cases(selector: Selector) -> Iterator[Case]:
    target = selector.target
    for name, heads, listed, sequences, each in LISTS:
        tokens, format = sequences * each, FORMATS[name]
        attend = selector.build(SPARSE_MLA, SparseSpec(heads, 512, 0.1, ((format, PAGE),)))
        cache = tiled_cache(target, format, PAGE, 1 + sequences * CONTEXT // PAGE)
        chosen = torch.rand(tokens, CONTEXT, device=target.device).topk(listed).indices.sort().values
        rows = (PAGE + torch.arange(tokens, device=target.device)[:, None] // each * CONTEXT + chosen).int()
        counts, queries = (
            torch.full_like(rows[:, 0], listed),
            probe_rows(target, tokens, heads, format.channels),
        )
        nbytes = len(rows.unique()) * format.row_bytes + queries.nbytes
        output = queries.new_empty(tokens, heads, 512)
        calls = [
            partial(attend, queries, Keys(replace(cache, pages=pages), rows, counts), output)
            for pages in copies_of(cache, rotations(nbytes) if sequences > 1 or each == 1 else 1)
        ]
        title = f"{name}, {heads} heads, {listed:,} rows, {sequences} x {each:,} queries"
        yield Case(title, attend.name, calls, nbytes, 2 * tokens * heads * listed * (format.channels + 512))


def indexer_cases(selector: Selector) -> Iterator[Case]:
    """Scores and top-k, in contexts of 32,000 tokens."""
    target, length = selector.target, 32000
    for model, spec in INDEXERS.items():
        choose, format = selector.build(INDEXER, spec), spec.format
        for name, count, start, width in (
            ("decode 1", 1, None, 1),
            ("decode 64", 64, None, 1),
            ("decode 64 of 2 tokens", 64, None, 2),
            ("decode 64 of 6 tokens", 64, None, 6),
            ("prefill 4,096", 1, length - 4096, 1),
        ):
            batch, rows = step_of([length] * count, start, target.device, width)
            tokens, nbytes = len(batch.positions), count * length // spec.ratio * format.row_bytes
            queries = in_format(probe_rows(target, tokens, spec.heads * format.channels), choose.input_format)
            weights, slots = probe_rows(target, tokens, spec.heads).float(), Runs.of(batch).slots
            cache = tiled_cache(target, format, spec.page_rows, rows // PAGE)
            calls = [
                partial(choose, queries, weights, pages, batch, slots)
                for pages in copies_of(cache, rotations(nbytes) if start is None else 1)
            ]
            flops = 2 * spec.heads * format.channels * _pairs(batch) / spec.ratio
            yield Case(f"{model}, {name}", choose.name, calls, nbytes, flops, choose.input_format is not None)


def index_input_cases(selector: Selector) -> Iterator[Case]:
    """What V3.2's indexer needs first: its queries' RoPE and FP8 cast, and its key's norm, RoPE and write."""
    target, heads, format = selector.target, V32_INDEXER.heads, V32_INDEXER.format
    rope, gains = random_rope(target.device, 64, CONTEXT, False), probe_rows(target, format.channels).float()
    rotate = selector.build(
        APPLY_ROPE, ApplyRopeSpec(heads, format.channels, rope, 0, output_format=V32_INDEXER.query_format)
    )
    write = selector.build(CACHE_WRITER, CacheWriterSpec(format, PAGE, rope, 0, gains, gains))
    pages = tiled_cache(target, format, PAGE, CONTEXT // PAGE).pages
    for tokens in 1, 32, CONTEXT:
        positions = torch.arange(tokens, dtype=torch.int32, device=target.device)
        queries, keys = (probe_rows(target, tokens, count * format.channels) for count in (heads, 1))
        title = f"of {tokens_label(tokens)}"
        calls = [partial(rotate, queries, positions)] * LAYERS
        yield Case(f"queries {title}", rotate.name, calls, 1.5 * queries.nbytes, 0)
        writes = [partial(write, keys, pages, positions, positions)] * LAYERS
        yield Case(f"keys {title}", write.name, writes, 1.5 * keys.nbytes, 0)


def _pairs(batch: PagedBatch) -> int:
    return int((batch.positions + 1).sum())
