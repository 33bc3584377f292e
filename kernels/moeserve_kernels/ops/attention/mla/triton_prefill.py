# mypy: allow-untyped-defs
"""MLA prefill in MHA mode: latents are expanded into each head's keys and values, for FlashAttention.

A program takes a tile of one head's queries, and is bound by the tensor cores.
The sequences' contexts are laid end to end, each padded with zeros to whole tiles, and expanded a bounded
stretch at a time. A query whose context outlasts a stretch carries its output and log-sum-exp to the next.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import Chunks, PagedBatch, padded_context
from moeserve_kernels.formats.triton_latent_cache import PageLayout, load_rows, load_tails
from moeserve_kernels.ops.attention.common.triton_rope import rotate
from moeserve_kernels.ops.attention.common.triton_softmax import LOG2_E, NO_PEAK, softmax_step
from moeserve_kernels.ops.attention.mla.reference import MlaSpec
from moeserve_kernels.ops.attention.mla.triton_attend import find_rows
from moeserve_kernels.runtime.triton_common import pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import launch

GATHERED_ROWS = 16
VARYING = ["rope_positions", "lengths", "starts", "query_tiles", "start", "size"]


@dataclass(frozen=True)
class PrefillTiles:
    """Launches the attention of one stretch."""

    queries: int
    keys: int
    warps: int
    stages: int
    stretch: int = 8192  # keys expanded at once: 512 MiB at 128 heads

    @classmethod
    def best(cls, target: Target) -> "PrefillTiles":
        if target.capability == 90:
            return cls(128, 128, 8, 2)
        return cls(128, 64, 8, 2) if target.fits_large_tiles else cls(64, 32, 4, 2)

    def source(self, rows: Tensor, width: int, target: Target) -> Any:
        return TensorDescriptor.from_tensor(rows, [self.keys, width]) if target.capability >= 90 else rows

    def launch(self, chunks: Chunks, heads: int, target: Target, *arguments: Any, **constants: Any) -> None:
        launch(
            _prefill, (most_tiles(chunks, self.queries), heads), target, *arguments, **constants,
            QUERIES=self.queries, KEYS=self.keys, COPY_ENGINE=target.capability >= 90, num_warps=self.warps,
            num_stages=self.stages,
        )  # fmt: skip


def most_tiles(chunks: Chunks, size: int) -> int:
    return (len(chunks.tokens) + (size - 1) * len(chunks.slots)) // size


def _query_tiles(batch: PagedBatch, size: int) -> Tensor:
    """int32 [tiles, 2]: a sequence and a first token, which is past its end for a tile to spare.

    The last queries have the most keys, so they go first.
    """
    chunks = batch.chunks
    assert chunks is not None
    counts = (chunks.starts.diff() + (size - 1)) // size
    ends = counts.cumsum(dim=0, dtype=torch.int32)
    tiles = torch.arange(most_tiles(chunks, size) - 1, -1, -1, dtype=torch.int32, device=ends.device)
    sequences = torch.searchsorted(ends[:-1], tiles, right=True, out_int32=True)
    return torch.stack((sequences, chunks.starts[sequences] + (tiles - (ends - counts)[sequences]) * size), 1)


def expanded_attention(
    queries: Tensor, cache: LatentCache, cache_scale: float, batch: PagedBatch, chunks: Chunks,
    output: ActivationBuffer, spec: MlaSpec, tiles: PrefillTiles, target: Target,
) -> None:  # fmt: skip
    """Fill the chunks' rows of `output`. Their own latents are in the cache already."""
    query_tiles = batch.plan(_query_tiles, tiles.queries)
    latents, tails = (queries.new_empty(tiles.stretch, width) for width in (spec.rank, spec.rope.dims))
    expanded = queries.new_empty(tiles.stretch, spec.heads * (spec.key_dim + spec.value_dim))
    carried = queries.new_empty(len(queries), spec.heads, spec.value_dim)
    totals = queries.new_empty(len(queries), spec.heads, dtype=torch.float32)
    widths = (expanded, spec.key_dim), (tails, spec.rope.dims), (expanded, spec.value_dim)
    sources = [tiles.source(rows, width, target) for rows, width in widths]
    for start in range(0, chunks.total_context, tiles.stretch):
        size = min(tiles.stretch, chunks.total_context - start)
        longest = min(padded_context(chunks.max_context), size)
        launch(
            _gather, (longest // GATHERED_ROWS, len(chunks.slots)), target, cache.pages, latents, tails,
            batch.page_table, batch.page_table.stride(0), chunks.slots, chunks.lengths, start, size,
            PAGE=PageLayout.of(cache), KEYS=tiles.keys, ROWS=GATHERED_ROWS,
        )  # fmt: skip
        torch.mm(latents[:size], spec.expansion.flatten(0, 1).T, out=expanded[:size])
        tiles.launch(
            chunks, spec.heads, target, *sources, queries, queries.stride(0), spec.rope.table,
            batch.rope_positions, output.tensors, carried, totals, spec.scale * cache_scale * LOG2_E.value,
            cache_scale, chunks.lengths, chunks.starts, query_tiles, start, size, HEADS=spec.heads,
            KEY=spec.key_dim, ROPE=spec.rope.dims, VALUE=spec.value_dim, INTERLEAVED=spec.rope.interleaved,
            **output.constants,
        )  # fmt: skip


@triton.jit
def _piece(lengths, sequence, start, size, lanes, KEYS: tl.constexpr):
    """A sequence's length, the range of its keys in this stretch, and what takes a key to its row there."""
    offset = 0
    for base in range(0, sequence, lanes.shape[0]):
        earlier = base + lanes
        offset += tl.sum((tl.load(lengths + earlier, earlier < sequence, 0) + (KEYS - 1)) // KEYS) * KEYS
    length = tl.load(lengths + sequence)
    shift = offset - start
    return length, tl.maximum(-shift, 0), tl.minimum(size - shift, tl.cdiv(length, KEYS) * KEYS), shift


@triton.jit(do_not_specialize=["page_table", "table_stride", "slots", "lengths", "start", "size"])
def _gather(
    pages, latents, tails, page_table, table_stride, slots, lengths, start, size, PAGE: tl.constexpr,
    KEYS: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    RANK: tl.constexpr = PAGE.format.body
    ROPE: tl.constexpr = PAGE.format.tail
    sequence = tl.program_id(1)
    length, low, high, shift = _piece(lengths, sequence, start, size, tl.arange(0, 128), KEYS)
    if low + tl.program_id(0) * ROWS < high:
        keys = low + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        own_pages = page_table + tl.load(slots + sequence).to(tl.int64) * table_stride
        rows, at = find_rows(own_pages, keys, length, PAGE, True), (keys + shift)[:, None]
        tl.store(latents + at * RANK + tl.arange(0, RANK)[None, :], load_rows(pages, rows, PAGE, RANK))
        tl.store(tails + at * ROPE + tl.arange(0, ROPE)[None, :], load_tails(pages, rows, PAGE))


@triton.jit
def _tile(
    source, row, column, STRIDE: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
    COPY_ENGINE: tl.constexpr,
):  # fmt: skip
    if COPY_ENGINE:
        tile = source.load([row, column])
    else:
        tile = tl.load(source + (row + tl.arange(0, KEYS))[:, None] * STRIDE + column + tl.arange(0, WIDTH))
    return tile


@triton.jit
def _walk(
    state, query, query_tail, keys, tails, values, low, high, shift, positions, scale, HEADS: tl.constexpr,
    KEYS: tl.constexpr, COPY_ENGINE: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    peak, mass, mixed = state
    KEY: tl.constexpr = query.shape[1]
    ROPE: tl.constexpr = query_tail.shape[1]
    VALUE: tl.constexpr = mixed.shape[1]
    STRIDE: tl.constexpr = HEADS * (KEY + VALUE)
    column = tl.program_id(1) * (KEY + VALUE)
    for key in range(low, high, KEYS):
        row = key + shift
        scores = tl.dot(query, _tile(keys, row, column, STRIDE, KEYS, KEY, COPY_ENGINE).T)
        scores = tl.dot(query_tail, _tile(tails, row, 0, ROPE, KEYS, ROPE, COPY_ENGINE).T, scores)
        if CAUSAL:
            scores = tl.where(key + tl.arange(0, KEYS)[None, :] <= positions[:, None], scores, float("-inf"))
        weights, decay, peak, mass = softmax_step(scores, scale, peak, mass)
        value = _tile(values, row, column + KEY, STRIDE, KEYS, VALUE, COPY_ENGINE)
        mixed = tl.dot(weights, value, mixed * decay[:, None])
    return peak, mass, mixed


@triton.jit
def query_tile(lengths, starts, query_tiles, start, size, lanes, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """This program's tokens and its keys in this stretch.

    Gives the first token, the end token and the first position; then the keys, as a start, the first that
    needs a mask and an end, with their shift; then whether these are the last keys that the tokens see.
    """
    sequence = tl.load(query_tiles + 2 * tl.program_id(0))
    length, low, high, shift = _piece(lengths, sequence, start, size, lanes, KEYS)
    end_token = tl.load(starts + sequence + 1)
    token = tl.load(query_tiles + 2 * tl.program_id(0) + 1)
    position = length - (end_token - token)
    reach = tl.where(token < end_token, tl.minimum(position + QUERIES, length), 0)
    diagonal = tl.minimum(tl.maximum((position + 1) // KEYS * KEYS, low), high)
    return (token, end_token, position), (low, diagonal, tl.minimum(reach, high), shift), reach <= high


@triton.jit(do_not_specialize=VARYING)
def _prefill(
    keys, tails, values, queries, stride, table, rope_positions, output, carried, totals, scale, gain,
    lengths, starts, query_tiles, start, size, HEADS: tl.constexpr, KEY: tl.constexpr, ROPE: tl.constexpr,
    VALUE: tl.constexpr, INTERLEAVED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    COPY_ENGINE: tl.constexpr, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    lanes = tl.arange(0, 128)
    tokens, span, finishes = query_tile(lengths, starts, query_tiles, start, size, lanes, QUERIES, KEYS)
    low, diagonal, high, shift = span
    if high <= low:
        return
    head, token = tl.program_id(1), (tokens[0] + tl.arange(0, QUERIES)).to(tl.int64)
    live = token < tokens[1]
    positions = tl.where(live, tokens[2] + tl.arange(0, QUERIES), 0)
    own = queries + token[:, None] * stride + head * (KEY + ROPE)
    query = tl.load(own + tl.arange(0, KEY)[None, :], live[:, None], 0.0)
    turning = tl.load(own + KEY + tl.arange(0, ROPE)[None, :], live[:, None], 0.0).to(tl.float32)
    query_tail = rotate(turning, table, tl.load(rope_positions + token, live, 0), INTERLEAVED, ROPE).to(
        tl.bfloat16
    )

    at = token * HEADS + head
    resumed = live & (low > 0)
    mixed = tl.load(carried + at[:, None] * VALUE + tl.arange(0, VALUE), resumed[:, None], 0.0).to(tl.float32)
    state = tl.load(totals + at, resumed, NO_PEAK), resumed.to(tl.float32), mixed
    state = _walk(
        state, query, query_tail, keys, tails, values, low, diagonal, shift, positions, scale, HEADS, KEYS,
        COPY_ENGINE, False,
    )  # fmt: skip
    peak, mass, mixed = _walk(
        state, query, query_tail, keys, tails, values, diagonal, high, shift, positions,
        scale, HEADS, KEYS, COPY_ENGINE, True,
    )  # fmt: skip
    mixed *= (1 / mass)[:, None]
    if finishes:
        store_rows(mixed * gain, output, token, live, head * VALUE, HEADS * VALUE, GROUP, POWER_OF_TWO)
    else:
        tl.store(carried + at[:, None] * VALUE + tl.arange(0, VALUE), mixed.to(tl.bfloat16), live[:, None])
        tl.store(totals + at, peak + tl.log2(mass), live)
