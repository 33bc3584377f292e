# mypy: allow-untyped-defs
"""Logprobs, ranks and the likeliest alternatives, summed in an order that no other row can change."""

import triton
import triton.language as tl

from moeserve_kernels.ops.step.sampling.triton_rows import INFINITY, TILE, first_of_best, load_tiles
from moeserve_kernels.runtime.triton_common import pdl_wait


@triton.jit(do_not_specialize=["tokens", "top"])
def score_tokens(
    logits, tokens, tile_peaks, logprobs, ranks, top_ids, top_logprobs, top,
    VOCAB: tl.constexpr, TILES: tl.constexpr, PADDED_TILES: tl.constexpr, GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    row_logits, row_peaks = logits + row * VOCAB, tile_peaks + row * TILES
    chosen = tl.load(row_logits + tl.maximum(tl.load(tokens + row), 0))

    likelier = tl.zeros((GROUP, TILE), tl.int32)
    for start in range(0, TILES, GROUP):
        group = start + tl.arange(0, GROUP)
        _, x = load_tiles(row_logits, group, VOCAB)
        likelier += (x > chosen).to(tl.int32)
        tl.store(row_peaks + group, tl.max(x, axis=1), mask=group < TILES)
    tl.store(ranks + row, 1 + tl.sum(likelier))
    tl.debug_barrier()

    tiles = tl.arange(0, PADDED_TILES)
    peaks = tl.load(row_peaks + tiles, mask=tiles < TILES, other=-INFINITY)
    peak = tl.max(peaks)
    masses = tl.zeros((GROUP, TILE), tl.float32)
    for start in range(0, TILES, GROUP):
        _, x = load_tiles(row_logits, start + tl.arange(0, GROUP), VOCAB)
        masses += tl.exp(x - peak)
    log_total = tl.log(tl.sum(masses))
    tl.store(logprobs + row, chosen - peak - log_total)

    # Take the best of the best tile, and let that tile's peak fall to its next token.
    last, last_id = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for place in range(top):
        tile = tl.minimum(first_of_best(peaks, tiles), TILES - 1)
        ids = tile * TILE + tl.arange(0, TILE)
        left = tl.load(row_logits + ids, mask=ids < VOCAB, other=-INFINITY)
        left = tl.where((left < last) | ((left == last) & (ids > last_id)), left, -INFINITY)
        last, last_id = tl.max(left), first_of_best(left, ids)
        peaks = tl.where(tiles == tile, tl.max(tl.where(ids == last_id, -INFINITY, left)), peaks)
        tl.store(top_ids + row * top + place, last_id)
        tl.store(top_logprobs + row * top + place, last - peak - log_total)
