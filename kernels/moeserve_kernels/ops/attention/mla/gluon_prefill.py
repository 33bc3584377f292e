# mypy: allow-untyped-defs
"""MLA prefill in MHA mode on Hopper: FlashAttention-3's schedule, for keys of 128 + 64 and values of 128.

One warp copies tiles of keys and values by TMA. Two warpgroups own 64 queries each, and take turns at the
tensor cores, which bound the kernel. Each scores one tile while it adds the values of the tile before, so its
softmax runs under those GEMMs.
"""

from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import Chunks
from moeserve_kernels.ops.attention.common.triton_softmax import NO_PEAK
from moeserve_kernels.ops.attention.mla.gluon_common import (
    COPIED,
    OPERAND,
    barriers,
    copy_rows,
    copy_tile,
    quantize_rows,
    signal,
    sync_group,
)
from moeserve_kernels.ops.attention.mla.reference import MlaSpec
from moeserve_kernels.ops.attention.mla.triton_prefill import VARYING, PrefillTiles, most_tiles, query_tile
from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch
from moeserve_kernels.runtime.triton_launch import launch

ROWS = gl.constexpr(64)  # of a warp group
TILE = gl.constexpr(128)  # keys in a tile, and the channels of a key or a value
TAIL = gl.constexpr(64)
STAGES = gl.constexpr(2)
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE.value, 16]))
WEIGHTS = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
BY_ROW = gl.constexpr(gl.SliceLayout(1, SUMS.value))
# Where a head is only a few tiles of work, a program takes several, so that copies run ahead of their use.
SHORT_STRETCH_TILES = 16
MOST_HEADS, WAVES = 4, 6


@dataclass(frozen=True)
class GluonPrefill(PrefillTiles):
    queries: int = 2 * ROWS.value
    keys: int = TILE.value
    warps: int = 4
    stages: int = STAGES.value

    @staticmethod
    def fits(spec: MlaSpec) -> bool:
        group = spec.output_format.group if spec.output_format else TILE
        return (
            spec.key_dim == spec.value_dim == group == TILE
            and spec.rope.dims == TAIL
            and spec.rope.interleaved
        )

    def source(self, rows: Tensor, width: int, target: Target) -> Any:
        return TensorDescriptor.from_tensor(rows, [self.keys, width], OPERAND.value)

    def launch(self, chunks: Chunks, heads: int, target: Target, *arguments: Any, **constants: Any) -> None:
        tiles, each = triton.cdiv(len(chunks.tokens), self.queries), 1
        if tiles <= SHORT_STRETCH_TILES * len(chunks.slots):
            each = min(max(tiles * heads // (WAVES * target.num_sms), 1), MOST_HEADS)
        grid = most_tiles(chunks, self.queries), triton.cdiv(heads, each)
        launch(
            _prefill_hopper, grid, target, *arguments, each,
            **constants, num_warps=self.warps, maxnreg=168,
        )  # fmt: skip


@gluon.jit
def _copy_tiles(keys, tails, values, buffers, heads, span):
    key_tiles, tail_tiles, value_tiles, keys_full, keys_free, values_full, values_free, _turns = buffers
    low, _diagonal, high, shift = span
    step = 0
    for head in range(heads[0], heads[1]):
        for row in range(low + shift, high + shift, TILE):
            stage, phase = step % STAGES, step // STAGES & 1
            full = keys_full.index(stage)
            mbarrier.wait(keys_free.index(stage), phase ^ 1)
            mbarrier.expect(full, 2 * TILE * (TILE + TAIL))
            copy_tile(keys, [row, head * 2 * TILE], full, key_tiles.index(stage))
            copy_tile(tails, [row, 0], full, tail_tiles.index(stage))
            full = values_full.index(stage)
            mbarrier.wait(values_free.index(stage), phase ^ 1)
            mbarrier.expect(full, 2 * TILE * TILE)
            copy_tile(values, [row, (head * 2 + 1) * TILE], full, value_tiles.index(stage))
            step += 1


@gluon.jit
def _load_query(query, own, stride, table, rope_positions, count):
    """`own` points at the first of `count` queries. Their last channels are rotated on the way."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, COPIED))[:, None]
    source = gl.multiple_of(own + row.to(gl.int64) * stride, [16, 16])
    sync_group()  # the last output has left this buffer
    columns = gl.arange(0, TILE, gl.SliceLayout(0, COPIED))[None, :]
    copy_rows(query[0], source + columns, row < count)
    async_copy.commit_group()
    x = gl.load(source + TILE + gl.arange(0, TAIL, gl.SliceLayout(0, COPIED))[None, :], row < count, 0.0)
    a, b = x.to(gl.float32).reshape(ROWS, TAIL // 2, 2).split()
    PAIRS: gl.constexpr = a.type.layout
    pair_row = gl.arange(0, ROWS, gl.SliceLayout(1, PAIRS))[:, None]
    position = gl.load(rope_positions + pair_row, pair_row < count, 0)
    angles = gl.multiple_of(table + position.to(gl.int64) * TAIL, [16, 16])
    angles += gl.arange(0, TAIL // 2, gl.SliceLayout(0, PAIRS))[None, :]
    cos, sin = gl.load(angles, pair_row < count, 0.0), gl.load(angles + TAIL // 2, pair_row < count, 0.0)
    query[1].store(gl.join(a * cos - b * sin, b * cos + a * sin).reshape(ROWS, TAIL).to(gl.bfloat16))
    async_copy.wait_group(0)
    fence_async_shared()
    sync_group()


@gluon.jit
def _prefetch_query(own, stride, count):
    lane = gl.arange(0, 4 * ROWS, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch(own + gl.minimum(lane // 4, count - 1).to(gl.int64) * stride + gl.minimum(lane % 4, 2) * TAIL)


@gluon.jit
def _start_scores(query, buffers, step):
    keys, tails = buffers[0].index(step % STAGES), buffers[1].index(step % STAGES)
    scores = gl.zeros([ROWS, TILE], gl.float32, SUMS)
    scores = warpgroup_mma(query[0], keys.permute((1, 0)), scores, use_acc=False, is_async=True)
    return warpgroup_mma(query[1], tails.permute((1, 0)), scores, is_async=True)


@gluon.jit
def _weigh(scores, key, diagonal, position, scale, peak, mass):
    if key >= diagonal:
        newest = position - key + gl.arange(0, ROWS, BY_ROW)
        seen = gl.arange(0, TILE, gl.SliceLayout(0, SUMS))[None, :] <= newest[:, None]
        scores = gl.where(seen, scores, float("-inf"))
    new_peak = gl.maximum(peak, gl.max(scores, axis=1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    return weights, decay, new_peak, mass * decay + gl.sum(weights, axis=1)


@gluon.jit
def _store(sums, staging, result, stride, count):
    """Store the first `count` rows, whole, by way of shared memory."""
    sync_group()  # every warp's last wgmma has read the query that `staging` held
    staging.store(sums.to(gl.bfloat16))
    sync_group()
    row = gl.arange(0, ROWS, gl.SliceLayout(1, COPIED))[:, None]
    places = (
        gl.multiple_of(result, 16) + row * stride + gl.arange(0, TILE, gl.SliceLayout(0, COPIED))[None, :]
    )
    gl.store(places, staging.load(COPIED).to(result.dtype.element_ty), row < count)


@gluon.jit
def _store_fp8(sums, staging, output, at, count, HEADS: gl.constexpr, POWER_OF_TWO: gl.constexpr):
    quantized, scales = quantize_rows(sums.to(gl.bfloat16), POWER_OF_TWO)
    row = gl.arange(0, ROWS, BY_ROW)
    gl.store(output[1] + at + row * HEADS, scales, row < count)
    _store(quantized.to(gl.float32), staging, output[0] + at * TILE, HEADS * TILE, count)


@gluon.jit
def _attend(
    query, buffers, heads, span, tokens, finishes, inputs, results, GROUP: gl.constexpr, HEADS: gl.constexpr,
    POWER_OF_TWO: gl.constexpr,
):  # fmt: skip
    _keys, _tails, values, keys_full, keys_free, values_full, values_free, turns = buffers
    queries, stride, table, rope_positions, scale, gain = inputs
    output, carried, totals = results
    low, diagonal, high, _shift = span
    token, position = (tokens[0] + GROUP * ROWS).to(gl.int64), tokens[2] + GROUP * ROWS
    count, row = tokens[1] - tokens[0] - GROUP * ROWS, gl.arange(0, ROWS, BY_ROW)
    step, turn = 0, 1 - GROUP
    for head in range(heads[0], heads[1]):
        at = token * HEADS + head
        own = queries + token * stride + head * (TILE + TAIL)
        _load_query(query, own, stride, table, rope_positions + token, count)
        if head + 1 < heads[1] and count > 0:
            _prefetch_query(own + (TILE + TAIL), stride, count)
        resumed = (row < count) & (low > 0)
        peak, mass = gl.load(totals + at + row * HEADS, resumed, NO_PEAK), resumed.to(gl.float32)

        mbarrier.wait(keys_full.index(step % STAGES), step // STAGES & 1)
        scores = warpgroup_mma_wait(0, deps=[_start_scores(query, buffers, step)])
        signal(keys_free.index(step % STAGES))
        exact, decay, peak, mass = _weigh(scores, low, diagonal, position, scale, peak, mass)
        weights = gl.convert_layout(exact.to(gl.bfloat16), WEIGHTS, assert_trivial=True)
        sums = gl.zeros([ROWS, TILE], gl.float32, SUMS)
        if low > 0:
            earlier = gl.multiple_of(carried + at * TILE, 16) + row[:, None] * (HEADS * TILE)
            earlier += gl.arange(0, TILE, gl.SliceLayout(0, SUMS))[None, :]
            sums = gl.load(earlier, resumed[:, None], 0.0).to(gl.float32) * decay[:, None]
        mbarrier.wait(values_full.index(step % STAGES), step // STAGES & 1)
        for key in range(low + TILE, high, TILE):
            stage, following = step % STAGES, (step + 1) % STAGES
            mbarrier.wait(keys_full.index(following), (step + 1) // STAGES & 1)
            mbarrier.wait(turns.index(GROUP), turn & 1)
            scoring = _start_scores(query, buffers, step + 1)
            mixing = warpgroup_mma(weights, values.index(stage), sums, is_async=True)
            signal(turns.index(1 - GROUP))
            scores = warpgroup_mma_wait(1, deps=[scoring])
            signal(keys_free.index(following))
            exact, decay, peak, mass = _weigh(scores, key, diagonal, position, scale, peak, mass)
            # Waiting here also keeps the assembler from moving the next wait ahead of the softmax.
            mbarrier.wait(values_full.index(following), (step + 1) // STAGES & 1)
            sums, weights, exact = warpgroup_mma_wait(0, deps=[mixing, weights, exact])
            signal(values_free.index(stage))
            sums *= decay[:, None]
            weights = gl.convert_layout(exact.to(gl.bfloat16), WEIGHTS, assert_trivial=True)
            step += 1
            turn += 1
        mixing = warpgroup_mma(weights, values.index(step % STAGES), sums, is_async=True)
        sums, weights = warpgroup_mma_wait(0, deps=[mixing, weights])
        signal(values_free.index(step % STAGES))
        step += 1

        sums *= (gl.where(finishes, gain, 1.0) / mass)[:, None]
        if not finishes:
            gl.store(totals + at + row * HEADS, peak + gl.log2(mass), row < count)
            _store(sums, query[0], carried + at * TILE, HEADS * TILE, count)
        elif len(output) == 1:
            _store(sums, query[0], output[0] + at * TILE, HEADS * TILE, count)
        else:
            _store_fp8(sums, query[0], output, at, count, HEADS, POWER_OF_TWO)


@gluon.jit
def _query_buffers():
    plain = gl.allocate_shared_memory(gl.bfloat16, [ROWS, TILE], OPERAND)
    return plain, gl.allocate_shared_memory(gl.bfloat16, [ROWS, TAIL], OPERAND)


@gluon.jit(do_not_specialize=[*VARYING, "heads_each"])
def _prefill_hopper(
    keys, tails, values, queries, stride, table, rope_positions, output, carried, totals, scale, gain,
    lengths, starts, query_tiles, start, size, heads_each, HEADS: gl.constexpr, KEY: gl.constexpr,
    ROPE: gl.constexpr, VALUE: gl.constexpr, INTERLEAVED: gl.constexpr, GROUP: gl.constexpr,
    POWER_OF_TWO: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    gl.static_assert(KEY == TILE and VALUE == TILE and GROUP == TILE and ROPE == TAIL and INTERLEAVED)
    pdl_wait(PDL)
    lanes = gl.arange(0, 32, gl.BlockedLayout([1], [32], [4], [0]))
    tokens, span, finishes = query_tile(lengths, starts, query_tiles, start, size, lanes, 2 * ROWS, TILE)
    if span[2] > span[0]:
        buffers = (
            gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, TILE], OPERAND),
            gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, TAIL], OPERAND),
            gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE, TILE], OPERAND),
            barriers(STAGES, 1),
            barriers(STAGES, 2),
            barriers(STAGES, 1),
            barriers(STAGES, 2),
            barriers(2, 1),
        )
        fence_async_shared()
        heads = gl.program_id(1) * heads_each, gl.minimum((gl.program_id(1) + 1) * heads_each, HEADS)
        inputs, results = (queries, stride, table, rope_positions, scale, gain), (output, carried, totals)
        gl.warp_specialize(
            [
                (_attend, (_query_buffers(), buffers, heads, span, tokens, finishes, inputs, results,
                           0, HEADS, POWER_OF_TWO)),
                (_attend, (_query_buffers(), buffers, heads, span, tokens, finishes, inputs, results,
                           1, HEADS, POWER_OF_TWO)),
                (_copy_tiles, (keys, tails, values, buffers, heads, span)),
            ],
            [4, 1],
            [240, 24],
        )  # fmt: skip
