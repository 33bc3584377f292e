# mypy: allow-untyped-defs
"""Chunked gated delta net prefill in Triton (the WY form), in tiles of 64 tokens and heads of up to 128.

Within a tile, the corrections solve (I + A) C = strength * (V - decay * K S), where S is the matrix before
the tile and A holds the products of its keys with earlier ones. So C = U - W S, and U and W need no S: all
tiles find them at once, and only the scan that carries S runs in order. Operands are FP16, since keys have
unit length and BF16's rounding would build up in S. The scan's chain of dependent GEMMs bounds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.gated_delta_net.reference import DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.triton_parts import (
    convolved,
    decay_and_strength,
    output_gains,
    store_normed,
    unit_length,
)
from moeserve_kernels.ops.gated_delta_net.triton_recurrent import RecurrentDeltaNet, Saved, cuts_of
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

LEVELS = tl.constexpr(6)
TILE = tl.constexpr(2**LEVELS.value)
SCAN_COLUMNS = 32
ELEMENTWISE_ROWS = 16


def _pieces(batch: PagedBatch) -> Tensor:
    """Each chunk's start and its cut, and then the end. Tiles begin anew at each."""
    assert batch.chunks is not None
    starts = batch.chunks.starts
    cuts = starts[:-1] + batch.plan(cuts_of)[:, 1]
    return torch.cat((torch.stack((starts[:-1], cuts), dim=1).flatten(), starts[-1:]))


class ChunkedDeltaNet(RecurrentDeltaNet):
    name = "triton"

    @classmethod
    def refusal(cls, spec: DeltaNetSpec, target: Target) -> str | None:
        reason = "rounds by where a chunk begins" if target.deterministic else None
        return super().refusal(spec, target) or reason

    def _prefill(
        self, qkvz: Tensor, ba: Tensor, pool: Tensor, batch: PagedBatch, saved: Saved,
        output: ActivationBuffer,
    ) -> None:  # fmt: skip
        chunks, pieces = batch.chunks, batch.plan(_pieces)
        assert chunks is not None
        spec, target, sequences = self.spec, self.target, len(chunks.slots)
        channels, dim, tokens, end = spec.taps.shape[1], spec.key_dim, len(chunks.tokens), chunks.tokens.stop
        runs = chunks.slots, chunks.lengths, chunks.starts
        widths = channels, spec.heads * dim, spec.heads * dim, spec.heads * TILE.value
        mixed, w, u, matches = (qkvz.new_empty(end, width, dtype=torch.float16) for width in widths)
        log_decays = pool.new_empty(end, spec.heads)
        launch(
            _convolve, (tokens // ELEMENTWISE_ROWS + sequences, channels // dim), target,
            qkvz, qkvz.stride(0), pool, *runs, sequences, spec.taps, mixed, **self.layout,
            TAPS=len(spec.taps), ROWS=ELEMENTWISE_ROWS,
        )  # fmt: skip
        launch(
            _solve, ((tokens // TILE.value + 2 * sequences) * spec.heads,), target,
            mixed, ba, ba.stride(0), pieces, 2 * sequences, spec.rates, spec.biases, w, u, matches,
            log_decays, **self.heads,
        )  # fmt: skip
        launch(
            _scan, (sequences * spec.heads * dim // SCAN_COLUMNS,), target,
            mixed, w, u, matches, log_decays, pool, *saved, chunks.slots, pieces, **self.heads,
            SLOT=spec.slot_size, COLUMNS=SCAN_COLUMNS, num_stages=3 if target.fits_large_tiles else 2,
        )  # fmt: skip
        launch(
            _finish, (spec.heads, triton.cdiv(tokens, ELEMENTWISE_ROWS)), target,
            mixed[:, -spec.heads * dim :], channels, qkvz[:, channels:], qkvz.stride(0), chunks.tokens.start,
            end, spec.norm, spec.eps, output.tensors, spec.heads, dim, spec.gate == "silu", ELEMENTWISE_ROWS,
            **output.constants, num_warps=2,
        )  # fmt: skip


@triton.jit
def _locate(tile, starts, sequences, ROWS: tl.constexpr):
    """A tile's chunk, that chunk's first token and length, and the tile's first step in it.

    Chunk i's tiles begin at i plus the whole tiles that the tokens before it would fill, so some are idle.
    """
    origin, low, high = tl.load(starts), sequences * 0, sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = (tl.load(starts + middle) - origin) // ROWS + middle <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    first = tl.load(starts + low)
    return low, first, tl.load(starts + low + 1) - first, (tile - low - (first - origin) // ROWS) * ROWS


@triton.jit(do_not_specialize=["slots", "lengths", "starts", "sequences"])
def _convolve(
    qkvz, stride, pool, slots, lengths, starts, sequences, taps, mixed, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, RING: tl.constexpr, SLOT: tl.constexpr, TAPS: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    pdl_wait(PDL)
    sequence, first, count, begin = _locate(tl.program_id(0), starts, sequences, ROWS)
    slot, first = tl.load(slots + sequence).to(tl.int64), first.to(tl.int64)
    steps, channels = begin + tl.arange(0, ROWS)[:, None], tl.program_id(1) * DIM + tl.arange(0, DIM)[None, :]
    live = ((steps < count) & (slot != 0)).broadcast_to(ROWS, DIM)
    x = convolved(
        qkvz + first * stride, stride, pool + slot * SLOT + HEADS * DIM * DIM, taps, steps,
        tl.load(lengths + sequence) - count, channels, live, CHANNELS, TAPS, RING,
    )  # fmt: skip
    if tl.program_id(1) < 2 * KEY_HEADS:
        x = unit_length(x)
    tl.store(mixed + (first + steps) * CHANNELS + channels, x.to(tl.float16), steps < count)


@triton.jit
def _invert(lower, i, j):
    """(I + lower)^-1, by doubling the blocks on its diagonal. A power series would cancel ruinously."""
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower.to(tl.float32), 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, between).to(tl.float16), blocks)
    return inverse


@triton.jit(do_not_specialize=["ba_stride", "starts", "sequences"])
def _solve(
    mixed, ba, ba_stride, starts, sequences, rates, biases, w, u, matches, log_decays,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """For one tile and head: W, U, how each query matches the keys up to it, and the decay so far."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    head = tl.program_id(0) % HEADS
    pdl_wait(PDL)
    _, first, count, begin = _locate(tl.program_id(0) // HEADS, starts, sequences, TILE)
    if begin >= count:
        return
    lanes, columns = tl.arange(0, TILE), tl.arange(0, DIM)[None, :]
    tokens, live = (first + begin).to(tl.int64) + lanes, begin + lanes < count
    i, j, results = lanes[:, None], lanes[None, :], tokens * HEADS + head
    log_decay, strength = decay_and_strength(ba + tokens * ba_stride, rates, biases, head, live, HEADS)
    log_decay = tl.cumsum(log_decay, 0)
    tl.store(log_decays + results, log_decay, live)
    live, results = live[:, None], results[:, None]
    fade = tl.where(i >= j, tl.exp(tl.minimum(log_decay[:, None] - log_decay[None, :], 0.0)), 0.0)

    rows, key_head = mixed + tokens[:, None] * CHANNELS + columns, head // (HEADS // KEY_HEADS)
    q = tl.load(rows + key_head * DIM, live, 0.0)
    k = tl.load(rows + (KEY_HEADS + key_head) * DIM, live, 0.0)
    tl.store(matches + results * TILE + j, (tl.dot(q, k.T) * fade).to(tl.float16), live)
    lower = tl.where(i > j, tl.dot(k, k.T) * fade * strength[:, None], 0.0).to(tl.float16)
    solver = _invert(lower, i, j) * strength[None, :]
    v = tl.load(rows + (2 * KEY_HEADS + head) * DIM, live, 0.0)
    tl.store(u + results * DIM + columns, tl.dot(solver.to(tl.float16), v).to(tl.float16), live)
    solver *= tl.exp(log_decay)[None, :]
    tl.store(w + results * DIM + columns, tl.dot(solver.to(tl.float16), k).to(tl.float16), live)


@triton.jit(do_not_specialize=["cuts", "slots"])
def _scan(
    mixed, w, u, matches, log_decays, pool, snapshots, cuts, slots, pieces, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, SLOT: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Carries some columns of one matrix through a chunk. What the queries read replaces the values."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + HEADS) * DIM
    PARTS: tl.constexpr = DIM // COLUMNS
    sequence, head = tl.program_id(0) // (PARTS * HEADS), tl.program_id(0) // PARTS % HEADS
    lanes, keys, key_head = tl.arange(0, TILE), tl.arange(0, DIM), head // (HEADS // KEY_HEADS)
    columns = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pdl_wait(PDL)
    slot, cells = tl.load(slots + sequence).to(tl.int64), head * DIM * DIM + keys[:, None] * DIM + columns
    if slot == 0:  # padding's values are zeros already
        return
    matrix = tl.load(pool + slot * SLOT + cells)
    for piece in range(2 * sequence, 2 * sequence + 2):
        first, end = tl.load(pieces + piece), tl.load(pieces + piece + 1)
        for begin in range(first, end, TILE):
            tokens = (begin + lanes).to(tl.int64)
            log_decay = tl.load(log_decays + tokens * HEADS + head, tokens < end, 0.0)[:, None]
            last = tl.load(log_decays + (tl.minimum(begin + TILE, end) - 1).to(tl.int64) * HEADS + head)
            tokens = tokens[:, None]
            live, results, rows = tokens < end, tokens * HEADS + head, mixed + tokens * CHANNELS
            before = matrix.to(tl.float16)
            corrections = tl.load(u + results * DIM + columns, live, 0.0).to(tl.float32)
            corrections -= tl.dot(tl.load(w + results * DIM + keys[None, :], live, 0.0), before)
            read = tl.dot(tl.load(rows + key_head * DIM + keys[None, :], live, 0.0), before) * tl.exp(
                log_decay
            )
            within = tl.load(matches + results * TILE + lanes[None, :], live, 0.0)
            read = tl.dot(within, corrections.to(tl.float16), read)
            tl.store(rows + (2 * KEY_HEADS + head) * DIM + columns, read.to(tl.float16), live)
            k = tl.load(rows + (KEY_HEADS + key_head) * DIM + keys[None, :], live, 0.0)
            lasting = corrections * tl.exp(tl.minimum(last - log_decay, 0.0))
            matrix = tl.dot(k.T, lasting.to(tl.float16), matrix * tl.exp(last))
        if (piece % 2 == 0) & (end > first):
            tl.store(snapshots + tl.load(cuts + piece).to(tl.int64) * SLOT + cells, matrix)
    tl.store(pool + slot * SLOT + cells, matrix)


@triton.jit(do_not_specialize=["first", "end"])
def _finish(
    reads, read_stride, gates, stride, first, end, norm, eps, output, HEADS: tl.constexpr, DIM: tl.constexpr,
    SILU: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    head, rows = tl.program_id(0), first + tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    channels = head * DIM + tl.arange(0, DIM)[None, :]
    pdl_wait(PDL)
    read = tl.load(reads + rows.to(tl.int64)[:, None] * read_stride + channels, (rows < end)[:, None], 0.0)
    gains = output_gains(gates, stride, norm, rows, rows < end, head, DIM, SILU)
    store_normed(read.to(tl.float32), gains, eps, output, rows, rows < end, head, HEADS, GROUP, POWER_OF_TWO)
