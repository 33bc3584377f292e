# mypy: allow-untyped-defs
"""MLA in MQA mode on Hopper: 64 heads by 64 rows of 512 or 576 channels a tile, on three warpgroups.

The sums of 64 heads over 512 channels fill half of an SM's registers, so two warpgroups hold half each. The
first also scores the keys, and hands the weights to the second through shared memory. The third gathers the
next tile of rows meanwhile. BF16 rows are bound by the tensor cores, and quantised ones by widening them.
"""

from collections.abc import Sequence

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import CacheFormat
from moeserve_kernels.ops.attention.common.triton_softmax import LOG2_E, start_softmax
from moeserve_kernels.ops.attention.mla.gluon_common import (
    OPERAND,
    PUBLISHING_ARRIVALS,
    barriers,
    publish,
    signal,
    sync_group,
)
from moeserve_kernels.ops.attention.mla.gluon_gather import (
    HALF,
    SIZE,
    STAGES,
    TAIL,
    VALUE_DIM,
    gather,
    tile_range,
)
from moeserve_kernels.ops.attention.mla.triton_attend import VARYING, Attender
from moeserve_kernels.ops.attention.mla.triton_split_kv import program_tokens, token_output
from moeserve_kernels.runtime.cuda.launch import hopper_refusal
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import INTERPRETED

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE.value, 16]))
SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF.value, 16]))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


def gluon_refusal(formats: Sequence[CacheFormat], value_dim: int, target: Target) -> str | None:
    if target.capability != 90 or INTERPRETED:
        return "needs a Hopper GPU"
    if value_dim != VALUE_DIM or any(f.channels - value_dim not in (0, TAIL) or f.body % 64 for f in formats):
        return "needs 512 value channels, and 0 or 64 more for keys"
    if len({format.body_type == "bfloat16" for format in formats}) > 1:
        return "needs both caches quantised, or neither"
    return hopper_refusal(target)


@gluon.jit
def _write_half(sums, mass, staging, result, heads):
    """Normalise half of the channels, and store them in whole rows by way of shared memory."""
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    sync_group()  # every warp's last GEMM has read the values that `staging` held
    staging.store((sums * gl.where(mass == 0, 0.0, 1 / mass)[:, None]).to(gl.bfloat16))
    sync_group()
    head = gl.program_id(0) * SIZE + gl.arange(0, SIZE, gl.SliceLayout(1, ROWS))[:, None]
    columns = gl.arange(0, HALF, gl.SliceLayout(0, ROWS))[None, :]
    gl.store(gl.multiple_of(result, 16) + head * VALUE_DIM + columns, staging.load(ROWS), head < heads)


@gluon.jit
def _score(plan, outputs, query, tiles, handed, sinks, heads, scale, HAS_TAIL: gl.constexpr):
    by_token, by_program, _ = plan
    query_left, query_right, query_tail, query_free = query
    left, right, tail, bias, full, free = tiles
    weights_buffer, factors, weights_full, weights_free = handed
    head = gl.program_id(0) * SIZE + gl.arange(0, SIZE, gl.SliceLayout(1, SCORES))
    step = 0
    first_token, end_token = program_tokens(by_program)
    for token in range(first_token, end_token):
        first, end, _count, _row = tile_range(plan, token)
        result, total, opens = token_output(by_token, token, heads, *outputs, VALUE_DIM)
        zeros = gl.zeros([SIZE], gl.float32, gl.SliceLayout(1, SCORES))
        sink = None if sinks is None else gl.load(sinks + head, (head < heads) & opens, float("-inf"))
        peak, mass = start_softmax(zeros, sink)
        sums = gl.zeros([SIZE, HALF], gl.float32, SUMS)
        for tile in range(first, end):
            stage = step % STAGES
            mbarrier.wait(full.index(stage), step // STAGES & 1)
            fence_async_shared()
            scores = gl.zeros([SIZE, SIZE], gl.float32, SCORES)
            scores = warpgroup_mma(
                query_left, left.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True
            )
            scores = warpgroup_mma(query_right, right.index(stage).permute((1, 0)), scores, is_async=True)
            if HAS_TAIL:
                scores = warpgroup_mma(query_tail, tail.index(stage).permute((1, 0)), scores, is_async=True)
            hidden = bias.index(stage).load(gl.SliceLayout(0, SCORES))
            scores = warpgroup_mma_wait(0, deps=[scores]) * scale + hidden[None, :]
            if tile == end - 1:
                signal(query_free)
            new_peak = gl.maximum(peak, gl.max(scores, axis=1))
            exact, decay = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
            weights = exact.to(gl.bfloat16)
            sums *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS), assert_trivial=True)[:, None]
            operand = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)
            pending = warpgroup_mma(operand, left.index(stage), sums, is_async=True)
            peak, mass = new_peak, mass * decay + gl.sum(exact, axis=1)
            mbarrier.wait(weights_free, step & 1 ^ 1)
            weights_buffer.store(weights)
            factors[0].store(decay)
            factors[1].store(mass)
            fence_async_shared()
            publish(weights_full.index(stage))
            sums, operand = warpgroup_mma_wait(0, deps=[pending, operand])
            signal(free.index(stage), tile < end - 1)
            step += 1
        gl.store(total + head, (peak + gl.log2(mass)) * (1 / LOG2_E), head < heads)
        last = (step - 1) % STAGES
        mass = gl.convert_layout(mass, gl.SliceLayout(1, SUMS), assert_trivial=True)
        _write_half(sums, mass, left.index(last), result, heads)
        signal(free.index(last))


@gluon.jit
def _follow(plan, outputs, tiles, handed, heads):
    by_token, by_program, _ = plan
    _left, right, _tail, _bias, full, free = tiles
    weights, factors, weights_full, weights_free = handed
    step = 0
    first_token, end_token = program_tokens(by_program)
    for token in range(first_token, end_token):
        first, end, _count, _row = tile_range(plan, token)
        sums = gl.zeros([SIZE, HALF], gl.float32, SUMS)
        mass = gl.zeros([SIZE], gl.float32, gl.SliceLayout(1, SUMS))
        for tile in range(first, end):
            stage = step % STAGES
            mbarrier.wait(full.index(stage), step // STAGES & 1)
            mbarrier.wait(weights_full.index(stage), step // STAGES & 1)
            sums *= factors[0].load(gl.SliceLayout(1, SUMS))[:, None]
            mass = factors[1].load(gl.SliceLayout(1, SUMS))
            sums = warpgroup_mma_wait(
                0, deps=[warpgroup_mma(weights, right.index(stage), sums, is_async=True)]
            )
            signal(weights_free)
            mbarrier.arrive(free.index(stage), pred=tile < end - 1)
            step += 1
        result, _total, _opens = token_output(by_token, token, heads, *outputs, VALUE_DIM)
        last = (step - 1) % STAGES
        _write_half(sums, mass, right.index(last), result + HALF, heads)
        signal(free.index(last))


@gluon.jit(do_not_specialize=VARYING)
def _attend_hopper(
    queries, query_stride, sinks, output, totals, parts, part_totals, by_token, by_program, pages, index,
    index_stride, extra_pages, extra_index, extra_stride, extra_width, heads, scale, PAGE: gl.constexpr,
    EXTRA: gl.constexpr, PAGED: gl.constexpr, VALUE: gl.constexpr, HEADS: gl.constexpr, TILE: gl.constexpr,
    PDL: gl.constexpr,
):  # fmt: skip
    gl.static_assert(VALUE == VALUE_DIM and HEADS == SIZE and TILE == SIZE)
    query = (
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, HALF], OPERAND),
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, HALF], OPERAND),
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, TAIL], OPERAND),
        barriers(1, 1).index(0),
    )
    tiles = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIZE, HALF], OPERAND),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIZE, HALF], OPERAND),
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, SIZE, TAIL], OPERAND),
        gl.allocate_shared_memory(gl.float32, [STAGES, SIZE], VECTOR),
        barriers(STAGES, PUBLISHING_ARRIVALS),
        barriers(STAGES, 2),
    )
    handed = (
        gl.allocate_shared_memory(gl.bfloat16, [SIZE, SIZE], OPERAND),
        (
            gl.allocate_shared_memory(gl.float32, [SIZE], VECTOR),
            gl.allocate_shared_memory(gl.float32, [SIZE], VECTOR),
        ),
        barriers(STAGES, PUBLISHING_ARRIVALS),  # one would do, but the compiler then spills in the loop
        barriers(1, 1).index(0),
    )
    pdl_wait(PDL)
    plan = by_token, by_program, gl.cdiv(extra_width, SIZE)
    outputs = output, totals, parts, part_totals
    HAS_TAIL: gl.constexpr = PAGE.format.channels > VALUE_DIM
    # The scorer gets the registers that the others leave. Widening rows takes more than copying them.
    GATHER_REGISTERS: gl.constexpr = 120 if PAGE.format.body_type == "bfloat16" else 136
    gl.warp_specialize(
        [
            (_score, (plan, outputs, query, tiles, handed, sinks, heads, scale, HAS_TAIL)),
            (_follow, (plan, outputs, tiles, handed, heads)),
            (gather, (
                plan, query, tiles, queries, query_stride, heads, pages, index, index_stride, extra_pages,
                extra_index, extra_stride, extra_width, PAGE, EXTRA, PAGED,
            )),
        ],
        [4, 4],
        [160, GATHER_REGISTERS],
    )  # fmt: skip


GLUON_ATTENDER = Attender(_attend_hopper, SIZE.value, SIZE.value, 1, {"num_warps": 4, "maxnreg": 168})
