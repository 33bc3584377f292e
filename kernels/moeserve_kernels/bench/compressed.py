"""DeepSeek V4's and V4.1's own operations: window attention and its prologue, the compressors, and mHC."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from moeserve_kernels.bench.caches import CONTEXT, LAYERS, PAGE, copies_of, step_of, tiled_cache
from moeserve_kernels.bench.case import Case, rotations, tokens_label
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.latent_cache import FORMATS, LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.compressor import COMPRESS, CompressSpec
from moeserve_kernels.ops.attention.compressor.reference import CompressionPlanner
from moeserve_kernels.ops.attention.mla.synthetic import random_rope
from moeserve_kernels.ops.attention.rotary import CacheWriterSpec
from moeserve_kernels.ops.attention.window import (
    WINDOW_ATTENTION,
    WINDOW_PROLOGUE,
    PrologueSpec,
    WindowCaches,
    WindowSpec,
    spread_entries,
)
from moeserve_kernels.ops.attention.window.reference import WindowPlan, WindowPlanner
from moeserve_kernels.ops.attention.window.synthetic import UE8M0, window_spec
from moeserve_kernels.ops.residual.mhc import MHC
from moeserve_kernels.ops.residual.mhc.synthetic import mhc_spec
from moeserve_kernels.ops.residual.norm import NormSpec

WINDOW, RING, DIM, TOP_K = 128, 133, 512, 512  # a ring has room for five drafts
# Sequences, where their chunks start, and the tokens of a decode.
STEPS = {
    "decode 1": (1, None, 1),
    "decode 32": (32, None, 1),
    "decode 256": (256, None, 1),
    "prefill 8,192": (1, 0, 1),
}
DRAFT_STEPS = {
    "decode 1 of 6 tokens": (1, None, 6),
    "decode 32 of 6 tokens": (32, None, 6),
    "decode 256 of 2 tokens": (256, None, 2),
}
WINDOWS: dict[str, dict[str, Any]] = {
    "v4": {"entries": "v4", "window": "v4", "ratio": 4, "query_eps": 1e-6},
    "v4.1": {"entries": "v4.1-fp4", "window": "v4.1"},
    "v4.1, 16 heads": {"entries": "v4.1-fp4", "window": "v4.1", "heads": 16},
}


def _window_step(
    selector: Selector, name: str, count: int, start: int | None, width: int
) -> tuple[PagedBatch, WindowPlan, WindowCaches]:
    target, format = selector.target, FORMATS[name]
    batch, _ = step_of([CONTEXT] * count, start, target.device, width)
    plan = WindowPlanner(WindowSpec(WINDOW, RING), target)(batch)
    caches = WindowCaches.of(tiled_cache(target, format, RING, 1 + count).pages, RING, batch)
    if caches.scratch is not None:
        LatentCache(caches.scratch, format, RING).write(plan.scratch_rows, probe_rows(target, CONTEXT, DIM))
    return batch, plan, caches


def window_cases(selector: Selector) -> Iterator[Case]:
    """The attention, with the RoPE on either side and the FP8 cast, in contexts of 8,192."""
    target = selector.target
    for model, options in WINDOWS.items():
        spec = window_spec(target, **options, ring=RING, positions=CONTEXT + 1, page_size=PAGE)
        attend, ((format, page_rows), (window, _)) = selector.build(WINDOW_ATTENTION, spec), spec.core.caches
        for name, (count, start, width) in (STEPS | DRAFT_STEPS).items():
            batch, plan, caches = _window_step(selector, options["window"], count, start, width)
            cache = tiled_cache(target, format, page_rows, 1 + count * CONTEXT // PAGE)
            keys = spread_entries(cache, spec, batch, TOP_K)
            queries = probe_rows(target, len(batch.positions), spec.core.heads * DIM)
            listed = keys.index[keys.index >= 0]
            nbytes = len(listed.unique()) * format.row_bytes + count * WINDOW * window.row_bytes
            nbytes += queries.nbytes * 3 // 2
            copies = copies_of(cache, rotations(max(nbytes, cache.pages.nbytes / 4)))
            layers = (replace(keys, cache=replace(cache, pages=pages)) for pages in copies)
            calls = [partial(attend, queries, caches, plan, own, batch, True) for own in layers]
            pairs = len(listed) + int((plan.lists.rows >= 0).sum())
            yield Case(f"{model}, {name}", attend.name, calls, nbytes, 4 * spec.core.heads * DIM * pairs)


def _writer(selector: Selector, name: str, page_rows: int) -> CacheWriterSpec:
    target, format = selector.target, FORMATS[name]
    rope, gains = random_rope(target.device, 64, CONTEXT), probe_rows(target, format.channels).float()
    return CacheWriterSpec(format, page_rows, rope, format.channels - rope.dims, gains)


def prologue_cases(selector: Selector) -> Iterator[Case]:
    """The norm of the query's latent, and the norm, RoPE and write of the window's row."""
    target = selector.target
    for (model, rank), (name, step) in product({"v4": 1024, "v4.1": 1280}.items(), STEPS.items()):
        norm = NormSpec(probe_rows(target, rank).float(), 1e-6, UE8M0)
        prologue = selector.build(WINDOW_PROLOGUE, PrologueSpec(norm, _writer(selector, model, RING)))
        batch, plan, caches = _window_step(selector, model, *step)
        x = probe_rows(target, len(batch.positions), rank + DIM)
        calls = [partial(prologue, x, caches, plan, batch.rope_positions)] * LAYERS
        yield Case(f"{model}, {name}", prologue.name, calls, 2 * x.nbytes, 0)


def compressor_cases(selector: Selector) -> Iterator[Case]:
    """Every decode closes a group, which is the most work. V4's entries go straight into their cache."""
    target, page = selector.target, 2 * PAGE

    def of_v4(format: str, ratio: int, overlap: bool) -> CompressSpec:
        writer = _writer(selector, format, page // ratio)
        bias = probe_rows(target, ratio, writer.format.channels * (1 + overlap)).float()
        return CompressSpec(ratio, writer.format.channels, overlap, 0, bias, writer)

    specs = {
        "v4, 1 in 4": of_v4("v4", 4, True),
        "v4, 1 in 128": of_v4("v4", 128, False),
        "v4's index keys": of_v4("index-fp8", 4, True),
        "v4.1, 1 in 2": CompressSpec(2, DIM, False),
    }
    for (model, spec), (name, (count, start, _)) in product(specs.items(), STEPS.items()):
        compress, pages = (
            selector.build(COMPRESS, spec),
            ScatteredPages([CONTEXT] * count, page, target.device),
        )
        decodes = [(slot, CONTEXT) for slot in range(1, count + 1)]
        batch = pages.batch(decodes) if start is None else pages.batch(chunks=[(1, start, CONTEXT)])
        projected = probe_rows(target, len(batch.positions), 2 * spec.width).float()
        rings = probe_rows(target, 1 + count, *spec.ring_shape).float()
        arguments = projected, rings, CompressionPlanner(spec.ratio, target)(batch)
        call: Callable[[], object] = partial(compress, *arguments)
        if writer := spec.writer:
            cache = LatentCache.poisoned(pages.num_pages, writer.format, writer.page_rows, target.device)
            call = partial(compress.write, *arguments, cache.pages)
        nbytes = projected.nbytes + count * (start is None) * spec.span * 2 * spec.dim * rings.itemsize
        yield Case(f"{model}, {name}", compress.name, [call] * LAYERS, nbytes, 0)


def mhc_cases(selector: Selector) -> Iterator[Case]:
    """A whole boundary. In a CUDA graph, a sublayer waits only for the part that makes its input."""
    target = selector.target
    for model, channels, lagging in ("v4", 4096, False), ("v4.1", 5120, True):
        spec = mhc_spec(target, channels, lagging, UE8M0)
        mhc = selector.build(MHC, spec)
        for tokens in 1, 32, 256, 8192:
            streams, output = probe_rows(target, tokens, 4, channels), probe_rows(target, tokens, channels)
            mix = torch.full((tokens, 6, 4), 0.25, device=target.device)
            nbytes = 2 * streams.nbytes + 2.5 * output.nbytes
            for part, call, weights in ("boundary", mhc, spec.weight.nbytes), ("input alone", mhc.read, 0):
                calls = [partial(call, streams, output, mix)] * min(rotations(nbytes), LAYERS)
                title = f"{model}, {tokens_label(tokens)}, {part}"
                yield Case(title, mhc.name, calls, nbytes + weights, 0)
