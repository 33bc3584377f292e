# mypy: allow-untyped-defs
"""The portable tensor-core GEMM: dense or by expert, plain or gated, in each weight format.

output[rows, N] = x[inputs, K] @ weights[N, K].T, in tiles of BLOCK_M by BLOCK_N. Bound by the tensor cores
for many tokens. For few it is bound by the weights' bytes: the operands are then swapped, and a dense GEMM
with too few tiles uses split-K. The gather, SwiGLU and the next GEMM's quantisation are fused.
"""

import triton
import triton.language as tl

from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch, store_rows

DENSE, FP8, FP4, NATIVE_FP4 = (tl.constexpr(kind) for kind in range(4))

# An E2M1 code dropped into a float32's exponent and mantissa is its value times 2^-126. The group's scale
# brings back as much of that as it can without overflowing, and the row's scale the rest.
FP4_GROUP_GAIN = tl.constexpr(2.0**118)
FP4_ROW_GAIN = 2.0**8
PREFETCHED_STEPS = tl.constexpr(8)


@triton.jit
def _dot(x, w, accumulator, WEIGHTS_FIRST: tl.constexpr):
    return tl.dot(w, x.T, accumulator) if WEIGHTS_FIRST else tl.dot(x, w.T, accumulator)


@triton.jit
def _load_inputs(x, live, start, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """`x` points at each row's first channel."""
    channels = start + tl.arange(0, BLOCK_K)[None, :]
    inside = live[:, None] if K % (2 * BLOCK_K) == 0 else live[:, None] & (channels < K)
    return tl.load(x[:, None] + channels, inside, 0.0)


@triton.jit
def _load_weights(values, rows, start, K: tl.constexpr, BLOCK_K: tl.constexpr):
    channels = start + tl.arange(0, BLOCK_K)[None, :]
    pointers = values + rows[:, None] * K + channels
    return tl.load(pointers) if K % BLOCK_K == 0 else tl.load(pointers, channels < K, 0.0)


@triton.jit
def _add_fp8(
    total, x, x_scales, weight, outputs, first_output, start, K: tl.constexpr, BLOCK: tl.constexpr,
    WEIGHTS_FIRST: tl.constexpr,
):  # fmt: skip
    """Scaling each step's sum into float32 also mends the tensor cores' short FP8 accumulation."""
    values, scales, _ = weight
    GRID_COLUMNS: tl.constexpr = (K + BLOCK[1] - 1) // BLOCK[1]
    w = _load_weights(values, outputs, start, K, x.shape[1])
    if x.dtype != w.dtype:
        w = w.to(x.dtype)
    scales += start // BLOCK[1]
    if BLOCK[0] % outputs.shape[0] == 0:
        scale = tl.load(scales + first_output // BLOCK[0] * GRID_COLUMNS)
    else:
        scale = tl.load(scales + outputs // BLOCK[0] * GRID_COLUMNS).expand_dims(1 if WEIGHTS_FIRST else 0)
    if x_scales is not None:
        scale *= x_scales.expand_dims(0 if WEIGHTS_FIRST else 1)
    return tl.fma(_dot(x, w, None, WEIGHTS_FIRST), scale, total)


@triton.jit
def _widen_fp4(codes, scales, GROUP: tl.constexpr):
    """`codes` has an E2M1 value in the top four bits of each int32."""
    BLOCK_M: tl.constexpr = codes.shape[0]
    values = ((codes >> 6) & (-(2**31) | 7 << 22)).to(tl.float32, bitcast=True)
    raw = tl.load(scales)
    scale = (raw.to(tl.int32) << 23).to(tl.float32, bitcast=True) if GROUP == 32 else raw.to(tl.float32)
    scaled = values.reshape(BLOCK_M, codes.shape[1] // GROUP, GROUP) * (scale * FP4_GROUP_GAIN)[:, :, None]
    return scaled.reshape(codes.shape).to(tl.bfloat16)


@triton.jit
def _add_fp4(total, x_low, x_high, weight, outputs, start, K: tl.constexpr, GROUP: tl.constexpr):
    """A step's low nibbles are the first half of its inputs, and its high nibbles the second."""
    packed, scales, _ = weight
    HALF: tl.constexpr = x_low.shape[1]
    PADDED: tl.constexpr = (K + 2 * HALF - 1) // (2 * HALF) * 2 * HALF
    codes = _load_weights(packed, outputs, start // 2, PADDED // 2, HALF).to(tl.int32)
    scales += outputs[:, None] * (PADDED // GROUP) + start // GROUP + tl.arange(0, HALF // GROUP)[None, :]
    total = tl.dot(_widen_fp4(codes << 28, scales, GROUP), x_low.T, total)
    return tl.dot(_widen_fp4(codes << 24, scales + HALF // GROUP, GROUP), x_high.T, total)


@triton.jit
def _add_native_fp4(total, x, x_scales, weight, outputs, start, K: tl.constexpr):
    packed, scales, _ = weight
    w = _load_weights(packed, outputs, start // 2, K // 2, x.shape[1])
    w_scales = _load_weights(scales, outputs, start // 16, K // 16, x_scales.shape[1])
    return tl.dot_scaled(x, x_scales, "e2m1", w.T, w_scales, "e2m1", total)


@triton.jit
def select_expert(weight, expert, STRIDES: tl.constexpr):
    values, scales, row_scales = weight
    return values + expert * STRIDES[0], scales + expert * STRIDES[1], row_scales + expert * STRIDES[2]


@triton.jit
def _find_rows(groups, tokens, tile, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr):
    """The expert and the output rows of a tile. Past the last tile the expert is -1."""
    if groups is None:
        rows = tile * BLOCK_M + tl.arange(0, BLOCK_M)
        return tl.full((), 0, tl.int64), rows, rows < tokens
    else:  # noqa: RET505 (only the branch taken may be compiled)
        counts, members = groups
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        count = tl.load(counts + experts, experts < EXPERTS, 0)
        tiles = tl.cdiv(count, BLOCK_M)
        passed = tl.cumsum(tiles) <= tile
        expert = tl.sum(passed.to(tl.int32))
        ranks = (tile - tl.sum(tl.where(passed, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
        live = ranks < tl.sum(tl.where(experts == expert, count, 0))
        rows = tl.load(members + expert * tokens + ranks, live, 0)
        return tl.where(expert < EXPERTS, expert, -1).to(tl.int64), rows, live


@triton.jit
def _prefetch_steps(
    values, first_output, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STEPS: tl.constexpr,
):  # fmt: skip
    outputs = tl.minimum(first_output + tl.arange(0, BLOCK_N), N - 1)[:, None]
    halves = tl.arange(0, 2 * triton.next_power_of_2(STEPS))[None, :]
    inputs = (halves // 2 * tl.num_programs(1) + tl.program_id(1)) * BLOCK_K + halves % 2 * (BLOCK_K // 2)
    prefetch(values + outputs.to(tl.int64) * K + tl.minimum(inputs, K - 1))


@triton.jit
def _sum_splits(parts, places, live, STRIDE, SPLITS: tl.constexpr):
    total = tl.load(parts + places, live, 0.0, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * STRIDE + places, live, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def _reduce_splits(split_k, total, up, live, GATED: tl.constexpr, SPLITS: tl.constexpr):
    """The CTA that finishes a tile last adds up all its parts, in a fixed order, and clears its counter."""
    parts, counters = split_k
    SIZE: tl.constexpr = total.shape[0] * total.shape[1]
    STRIDE: tl.constexpr = (1 + GATED) * SIZE
    parts += tl.program_id(0) * SPLITS * STRIDE
    places = tl.arange(0, total.shape[0])[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(parts + tl.program_id(1) * STRIDE + places, total, live)
    if GATED:
        tl.store(parts + tl.program_id(1) * STRIDE + SIZE + places, up, live)
    tl.debug_barrier()
    last = tl.atomic_add(counters + tl.program_id(0), 1, sem="acq_rel") == SPLITS - 1
    tl.store(counters + tl.program_id(0), 0, last)
    total = _sum_splits(parts, places, live & last, STRIDE, SPLITS)
    if GATED:
        up = _sum_splits(parts + SIZE, places, live & last, STRIDE, SPLITS)
    return total, up, last


@triton.jit
def swiglu(gate, up, limit):
    if limit is not None:
        gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    return gate * tl.sigmoid(gate) * up


@triton.jit(do_not_specialize=["tokens", "rows_per_input"])
def gemm(
    x, x_scales, x_stride, tokens, rows_per_input, groups, weight, up_weight, output, split_k, gain, limit,
    N: tl.constexpr, K: tl.constexpr, EXPERTS: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr,
    STRIDES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr, WEIGHTS_FIRST: tl.constexpr, SPLITS: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, INPUT_GROUPS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Output row r is made from input row r // rows_per_input. With `up_weight` it is their SwiGLU."""
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    if PDL and KIND < FP4 and groups is None and (SPLITS > 1 or BLOCK_M < 64):
        # Such a CTA has so few weights that their latency is most of its time.
        ahead = tl.program_id(0) % COLUMN_TILES * BLOCK_N
        _prefetch_steps(weight[0], ahead, N, K, BLOCK_N, BLOCK_K, min(STEPS // SPLITS, PREFETCHED_STEPS))
        if up_weight is not None:
            _prefetch_steps(
                up_weight[0], ahead, N, K, BLOCK_N, BLOCK_K, min(STEPS // SPLITS, PREFETCHED_STEPS)
            )
    pdl_wait(PDL)
    expert, rows, live = _find_rows(groups, tokens, tl.program_id(0) // COLUMN_TILES, EXPERTS, BLOCK_M)
    if expert < 0:
        return
    first_output = tl.program_id(0) % COLUMN_TILES * BLOCK_N
    outputs = first_output + tl.arange(0, BLOCK_N)
    if N % BLOCK_N != 0:
        outputs = tl.minimum(outputs, N - 1)
    if N * K >= 2**31:
        outputs = outputs.to(tl.int64)
    inputs = (rows // rows_per_input).to(tl.int64)
    x += inputs * x_stride
    if INPUT_GROUPS > 1:
        group = first_output // (N // INPUT_GROUPS)
        x += group * K
        inputs = inputs * INPUT_GROUPS + group
    first = select_expert(weight, expert, STRIDES)
    second = select_expert(weight if up_weight is None else up_weight, expert, STRIDES)
    total = tl.zeros((BLOCK_N, BLOCK_M) if WEIGHTS_FIRST else (BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros_like(total)

    for step in tl.range(0, STEPS // SPLITS, num_stages=STAGES):
        start = (step if SPLITS == 1 else step * SPLITS + tl.program_id(1)) * BLOCK_K
        if KIND == DENSE:
            tile = _load_inputs(x, live, start, K, BLOCK_K)
            total = _dot(tile, _load_weights(first[0], outputs, start, K, BLOCK_K), total, WEIGHTS_FIRST)
            if up_weight is not None:
                up = _dot(tile, _load_weights(second[0], outputs, start, K, BLOCK_K), up, WEIGHTS_FIRST)
        elif KIND == FP8:
            tile = _load_inputs(x, live, start, K, BLOCK_K)
            scales = (
                None if x_scales is None else tl.load(x_scales + inputs * STEPS + start // BLOCK_K, live, 0.0)
            )
            total = _add_fp8(
                total, tile, scales, first, outputs, first_output, start, K, BLOCK, WEIGHTS_FIRST
            )
            if up_weight is not None:
                up = _add_fp8(up, tile, scales, second, outputs, first_output, start, K, BLOCK, WEIGHTS_FIRST)
        elif KIND == FP4:
            tile = _load_inputs(x, live, start, K, BLOCK_K // 2)
            high = _load_inputs(x, live, start + BLOCK_K // 2, K, BLOCK_K // 2)
            total = _add_fp4(total, tile, high, first, outputs, start, K, BLOCK[1])
            if up_weight is not None:
                up = _add_fp4(up, tile, high, second, outputs, start, K, BLOCK[1])
        else:
            tile = _load_inputs(x, live, start // 2, K // 2, BLOCK_K // 2)
            scales = (
                x_scales + inputs[:, None] * (K // 16) + start // 16 + tl.arange(0, BLOCK_K // 16)[None, :]
            )
            total = _add_native_fp4(total, tile, tl.load(scales), first, outputs, start, K)
            if up_weight is not None:
                # A load that cannot be merged with the first: sm_100's compiler fails on shared scales.
                again = tl.load(scales, eviction_policy="evict_first")
                up = _add_native_fp4(up, tile, again, second, outputs, start, K)

    result, up = (total.T, up.T) if WEIGHTS_FIRST else (total, up)
    if split_k is not None:
        result, up, last = _reduce_splits(split_k, result, up, live[:, None], up_weight is not None, SPLITS)
        live &= last
    if KIND >= FP4:
        result *= (tl.load(first[2] + outputs) * gain)[None, :]
        up *= (tl.load(second[2] + outputs) * gain)[None, :]
    if up_weight is not None:
        result = swiglu(result, up, limit)
    columns = first_output + tl.arange(0, BLOCK_N)[None, :]
    if output[0].dtype.element_ty == tl.float32:
        matrix = tl.program_id(1) if split_k is None else 0  # unreduced splits have one each
        offsets = (matrix * tokens + rows.to(tl.int64))[:, None] * N + columns
        tl.store(output[0] + offsets, result, live[:, None] & (columns < N))
    else:
        store_rows(
            tl.where(columns < N, result, 0.0), output, rows, live, first_output, N, GROUP, POWER_OF_TWO
        )
