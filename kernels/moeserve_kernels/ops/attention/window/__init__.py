"""Attention over a sliding window and compressed entries, in which a row is both the key and the value."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.common.planner import count_differences
from moeserve_kernels.ops.attention.mla import LONG_CONTEXT
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.mla.mqa_decode import probed_tokens
from moeserve_kernels.ops.attention.rotary import CACHE_WRITER, stored_error
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA, random_cache
from moeserve_kernels.ops.attention.window.fused import HopperWindowAttention, TritonWindowAttention
from moeserve_kernels.ops.attention.window.reference import (
    PrologueSpec,
    WindowAttention,
    WindowAttentionSpec,
    WindowCaches,
    WindowPlanner,
    WindowPrologue,
    WindowSpec,
)
from moeserve_kernels.ops.attention.window.triton_prologue import TritonWindowPlanner, TritonWindowPrologue

__all__ = [
    "WINDOW_ATTENTION",
    "WINDOW_PLANNER",
    "WINDOW_PROLOGUE",
    "PrologueSpec",
    "WindowAttentionSpec",
    "WindowCaches",
    "WindowSpec",
]

PROBED_TOP_K = 512


def _probe_planner(planner: WindowPlanner, spec: WindowSpec) -> list[Tensor]:
    long = 2 * spec.ring + 3
    pages = ScatteredPages((long, long, 3), 16, planner.target.device)
    chunks = [(1, spec.ring, long), (3, 0, 3), (0, 0, 2), (0, 0, 0)]
    steps = (
        pages.batch([(2, long), (0, 0)], chunks, width=2),
        pages.batch([(3, 2)]),
        pages.batch(chunks=chunks[1:]),
    )
    return [x.float() for plan in map(planner, steps) for x in (*plan[:2], *plan.lists) if x is not None]


def _describe_prologue(spec: PrologueSpec) -> str:
    norm = spec.query_norm
    latent = f"{len(norm.weight)}" + f" to {norm.output_format}" * bool(norm.output_format)
    return f"{latent}, {CACHE_WRITER.describe(spec.writer)}"


def _probe_prologue(prologue: WindowPrologue, spec: PrologueSpec) -> list[Tensor]:
    target, writer = prologue.target, spec.writer
    batch = ScatteredPages((2, 6), 16, target.device).batch([(1, 1), (0, 0)], [(2, 1, 5)], rope_offset=1)
    plan = WindowPlanner(WindowSpec(writer.page_rows, writer.page_rows), target)(batch)
    rings = LatentCache.poisoned(3, writer.format, writer.page_rows, target.device)
    caches = WindowCaches.of(rings.pages, writer.page_rows, batch)
    x = probe_rows(target, 6, len(spec.query_norm.weight) + writer.format.channels)
    normed = prologue(x, caches, plan, batch.rope_positions)
    assert caches.scratch is not None
    scratch = LatentCache(caches.scratch, writer.format, writer.page_rows)
    return [as_seen(normed), rings.read(plan.ring_rows), scratch.read(plan.scratch_rows)]


def _describe_attention(spec: WindowAttentionSpec) -> str:
    norm = ", normalised queries" * (spec.query_eps is not None)
    return SPARSE_MLA.describe(spec.core) + norm + f", to {spec.output_format}" * bool(spec.output_format)


def spread_entries(cache: LatentCache, spec: WindowAttentionSpec, batch: PagedBatch, top_k: int) -> Keys:
    """All the entries that each token sees, or for a listed cache an evenly spread `top_k` of them."""
    slots, rows = Runs.of(batch).slots, cache.page_rows
    visible = (batch.positions + 1) // (spec.page_size // rows) * (slots != 0)
    if spec.core.paged:
        return Keys(cache, batch.page_table, visible, slots)
    counts, order = visible.clamp(max=top_k)[:, None], torch.arange(top_k, device=slots.device)
    entries = torch.where(order < counts, order * visible[:, None] // counts.clamp(min=1), 0)
    lists = batch.page_table[slots[:, None], entries // rows] * rows + entries % rows
    return Keys(cache, torch.where(order < counts, lists, -1).int(), counts[:, 0])


def _probe_attention(attention: WindowAttention, spec: WindowAttentionSpec) -> list[Tensor]:
    """Decodes in every size of batch, and a chunk, on one long context and one shorter than the window."""
    target, core = attention.target, spec.core
    long, (format, ring) = min(LONG_CONTEXT, len(spec.rope.table) - 1), core.caches[-1]
    pages = ScatteredPages((long, 3), spec.page_size, target.device)
    rings = random_cache(target, format, ring, 2 * ring).pages
    entries = random_cache(target, *core.caches[0], pages.num_pages * core.caches[0][1], seed=1)
    decodes = [(1, long), (2, 3), (0, 0)] * target.num_sms
    steps = [pages.batch(decodes[:tokens], rope_offset=1) for tokens in probed_tokens(core.heads, target)]
    chunks = [(1, max(long - 5, 0), long), *[(0, 0, 1)] * target.num_sms, (0, 0, 0)]  # enough to widen for
    results = []
    for batch in [*steps, pages.batch([(2, 3)], chunks, rope_offset=1)]:
        plan, caches = (
            WindowPlanner(WindowSpec(ring, ring), target)(batch),
            WindowCaches.of(rings, ring, batch),
        )
        if caches.scratch is not None:
            own = probe_rows(target, len(batch.positions), format.channels, seed=2)
            LatentCache(caches.scratch, format, ring).write(plan.scratch_rows, own)
        keys = spread_entries(entries, spec, batch, PROBED_TOP_K) if len(core.caches) > 1 else None
        queries = probe_rows(target, len(batch.positions), core.heads * core.value_dim, seed=3)
        results.append(as_seen(attention(queries, caches, plan, keys, batch)))
    return results


WINDOW_PLANNER = Operation(
    "window plan",
    (TritonWindowPlanner,),
    WindowPlanner,
    lambda spec: f"{spec.size} of {spec.ring}",
    _probe_planner,
    count_differences,
)
WINDOW_PROLOGUE = Operation(
    "window prologue",
    (TritonWindowPrologue,),
    WindowPrologue,
    _describe_prologue,
    _probe_prologue,
    stored_error,
)
WINDOW_ATTENTION = Operation(
    "window attention",
    (HopperWindowAttention, TritonWindowAttention),
    WindowAttention,
    _describe_attention,
    _probe_attention,
)
