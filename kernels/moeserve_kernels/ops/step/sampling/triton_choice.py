# mypy: allow-untyped-defs
"""Chooses a token for each row without sorting.

The survey spreads a row over many blocks, and leaves each tile's highest logit and highest noisy logit.
Without truncation that settles it. With it, one block goes over the tiles that can still matter:

- Min-p and top-k raise a floor. The k-th highest peak rules out all but k tiles; bisection does the rest.
- Top-p needs no threshold. If too much probability lies above the winner, so does the whole nucleus:
  the floor rises to just above the winner, and the next is tried: 1 + ln(1 / p) rounds on average.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.step.sampling import rows
from moeserve_kernels.ops.step.sampling.triton_rows import (
    INFINITY,
    MIN_P,
    TEMPERATURE,
    TILE,
    TOP_K,
    TOP_P,
    first_of_best,
    gumbel_noise,
    integer_knob,
    load_tiles,
    noise_keys,
    real_knob,
)
from moeserve_kernels.runtime.triton_common import pdl_wait

_FAILED = tl.constexpr(rows.FAILED)
_LOWEST_FINITE_LEVEL = tl.constexpr(-0x7F800000)


@triton.jit
def survey_logits(
    logits, slots, positions, knobs, peaks, noisy_peaks,
    VOCAB: tl.constexpr, TILES: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    if slot != 0:
        tiles = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
        ids, x = load_tiles(logits + row * VOCAB, tiles, VOCAB)
        x = tl.where(x == x, x, INFINITY)  # a maximum would drop NaN
        peak = tl.max(x, axis=1)
        noisy_peak = peak
        temperature = real_knob(knobs, slot, TEMPERATURE)
        # The noise costs most, and under top-k only a few tiles need it.
        if (temperature > 0) & (integer_knob(knobs, slot, TOP_K) <= 0):
            first_key, second_key = noise_keys(knobs, slot, tl.load(positions + row))
            noisy_peak = tl.max(x + temperature * gumbel_noise(ids, first_key, second_key), axis=1)
        tl.store(peaks + row * TILES + tiles, peak, mask=tiles < TILES)
        tl.store(noisy_peaks + row * TILES + tiles, noisy_peak, mask=tiles < TILES)


@triton.jit
def _level(x):
    """An int32 that is ordered as the float32 is, so that floors can be bisected and stepped."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _narrow(low, high, pivot, count, k):
    """One step of the search for a floor with k things on or above it. It ends when low + 1 >= high."""
    low = tl.where(count >= k, pivot, low)
    high = tl.where(count <= k, pivot, high)
    return low, high, (low >> 1) + (high >> 1) + (low & high & 1)


@triton.jit
def _list_tiles(listed, peak_levels, floor):
    """Write out the tiles that reach the floor, and return their number."""
    reaches = (peak_levels >= floor).to(tl.int32)
    tl.debug_barrier()  # the last list may still be in use
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, peak_levels.shape[0]), mask=reaches != 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _load_listed(logits, listed, start, count, VOCAB: tl.constexpr, GROUP: tl.constexpr):
    entries = start + tl.arange(0, GROUP)
    return load_tiles(logits, tl.load(listed + entries, mask=entries < count, other=VOCAB), VOCAB)


@triton.jit
def _top_k_floor(logits, listed, peak_levels, floor, k, VOCAB: tl.constexpr, GROUP: tl.constexpr):
    ceiling = tl.max(peak_levels) + 1
    high, pivot = ceiling, floor
    while floor + 1 < high:
        floor, high, pivot = _narrow(floor, high, pivot, tl.sum((peak_levels >= pivot).to(tl.int32)), k)
    count = _list_tiles(listed, peak_levels, floor)
    high, pivot = ceiling, floor
    while floor + 1 < high:
        reaching = tl.zeros((GROUP, TILE), tl.int32)
        for start in range(0, count, GROUP):
            _, x = _load_listed(logits, listed, start, count, VOCAB, GROUP)
            reaching += (_level(x) >= pivot).to(tl.int32)
        floor, high, pivot = _narrow(floor, high, pivot, tl.sum(reaching), k)
    return floor


@triton.jit
def _winner(
    logits, listed, count, floor, temperature, first_key, second_key, VOCAB: tl.constexpr, GROUP: tl.constexpr
):
    best = tl.full((GROUP, TILE), -INFINITY, tl.float32)
    best_ids = tl.zeros((GROUP, TILE), tl.int32)
    for start in range(0, count, GROUP):
        ids, x = _load_listed(logits, listed, start, count, VOCAB, GROUP)
        noisy = x + temperature * gumbel_noise(ids, first_key, second_key)
        better = (_level(x) >= floor) & (noisy > best)
        best, best_ids = tl.where(better, noisy, best), tl.where(better, ids, best_ids)
    return first_of_best(best, best_ids)


@triton.jit
def _masses(logits, listed, count, floor, level, peak, temperature, VOCAB: tl.constexpr, GROUP: tl.constexpr):
    """The unnormalised probability on or above the floor, and that strictly above `level`."""
    total = tl.zeros((GROUP, TILE), tl.float32)
    above = tl.zeros((GROUP, TILE), tl.float32)
    for start in range(0, count, GROUP):
        _, x = _load_listed(logits, listed, start, count, VOCAB, GROUP)
        mass = tl.exp((x - peak) * (1 / temperature))
        total += tl.where(_level(x) >= floor, mass, 0.0)
        above += tl.where(_level(x) > level, mass, 0.0)
    return tl.sum(total), tl.sum(above)


@triton.jit
def _truncated_choice(
    logits, listed, peaks, token, knobs, slot, first_key, second_key, VOCAB: tl.constexpr, GROUP: tl.constexpr
):
    """Without top-k, `token` is the winner of the whole row, and stands if it survives."""
    temperature, top_k = real_knob(knobs, slot, TEMPERATURE), integer_knob(knobs, slot, TOP_K)
    top_p, min_p = real_knob(knobs, slot, TOP_P), real_knob(knobs, slot, MIN_P)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        peak, peak_levels = tl.max(peaks), _level(peaks)
        floor = tl.full((), _LOWEST_FINITE_LEVEL, tl.int32)
        if min_p > 0:
            floor = tl.minimum(tl.maximum(floor, _level(peak + temperature * tl.log(min_p))), _level(peak))
        if top_k > 0:
            floor = _top_k_floor(logits, listed, peak_levels, floor, top_k, VOCAB, GROUP)
        nucleus = tl.full((), -1.0, tl.float32)  # the mass that top-p keeps, once it is known
        settled = tl.full((), 0, tl.int1)
        while not settled:
            count = _list_tiles(listed, peak_levels, floor)
            if (top_k > 0) | (_level(tl.load(logits + token)) < floor):
                token = _winner(
                    logits, listed, count, floor, temperature, first_key, second_key, VOCAB, GROUP
                )
            settled = top_p >= 1
            if top_p < 1:
                level = _level(tl.load(logits + token))
                total, above = _masses(logits, listed, count, floor, level, peak, temperature, VOCAB, GROUP)
                nucleus = tl.where(nucleus < 0, top_p * total, nucleus)
                settled = (above < nucleus) | (level >= _level(peak))
                floor = level + 1
    return token


@triton.jit
def choose_tokens(
    logits, slots, positions, knobs, peaks, noisy_peaks, tile_lists, tokens,
    VOCAB: tl.constexpr, TILES: tl.constexpr, PADDED_TILES: tl.constexpr, GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row)
    token = tl.full((), 0, tl.int32)
    if slot != 0:
        row_logits = logits + row * VOCAB
        tiles = tl.arange(0, PADDED_TILES)
        noisy = tl.load(noisy_peaks + row * TILES + tiles, mask=tiles < TILES, other=-INFINITY)
        temperature = real_knob(knobs, slot, TEMPERATURE)
        ids = first_of_best(noisy, tiles) * TILE + tl.arange(0, TILE)
        x = tl.load(row_logits + ids, mask=ids < VOCAB, other=-INFINITY)
        if tl.abs(tl.max(noisy)) == INFINITY:
            token = tl.full((), _FAILED, tl.int32)
        elif temperature > 0:
            first_key, second_key = noise_keys(knobs, slot, tl.load(positions + row))
            token = first_of_best(x + temperature * gumbel_noise(ids, first_key, second_key), ids)
            row_peaks = tl.load(peaks + row * TILES + tiles, mask=tiles < TILES, other=-INFINITY)
            listed = tile_lists + row * TILES
            token = _truncated_choice(
                row_logits, listed, row_peaks, token, knobs, slot, first_key, second_key, VOCAB, GROUP
            )
        else:
            token = first_of_best(x, ids)
    tl.store(tokens + row, token)
