# mypy: allow-untyped-defs
"""The portable GEMV, dense or by expert, for steps in which a weight serves about one token.

output[row, N] = x[row // rows_per_input, K] @ weights[N, K].T. Bound by the weights' bytes, or by latency. It
needs no tensor cores, so a program can take only a few outputs, which fills the card without split-K, and it
needs no sorting by expert and no quantised inputs. Each thread sums runs of inputs that share a scale.
"""

import triton
import triton.language as tl

from moeserve_kernels.ops.gemm.triton_gemm import DENSE, FP4, FP8, select_expert, swiglu
from moeserve_kernels.runtime.triton_common import pdl_wait

FP4_GAIN = tl.constexpr(2.0**14)  # an E2M1 code dropped into a float16 is its value over this


@triton.jit
def _fetch(
    weight, outputs, runs, K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr
):
    """[outputs, runs, RUN] stored values, and [outputs, runs] scales of their first and second inputs."""
    values, scales, _ = weight
    # FP4 rows are padded to whole steps of 128 inputs, and hold two inputs a byte.
    ROW: tl.constexpr = (K + 127) // 128 * 64 if KIND >= FP4 else K
    inside = runs[None, :] < ROW // RUN
    starts = outputs[:, None] * ROW + runs[None, :] * RUN
    w = tl.load(
        values + starts[:, :, None] + tl.arange(0, RUN),
        inside[:, :, None],
        0.0,
        eviction_policy="evict_first",
    )
    if KIND == DENSE:
        first, second = 1.0, 1.0
    elif KIND == FP8:
        scales += outputs[:, None] // BLOCK[0] * ((K + BLOCK[1] - 1) // BLOCK[1])
        first, second = tl.load(scales + runs[None, :] * RUN // BLOCK[1], inside, 0.0), 1.0
    else:
        low, high = _fp4_inputs(runs[None, :] * RUN, KIND)
        scales += outputs[:, None] * (2 * ROW // BLOCK[1])
        first, second = (
            tl.load(scales + low // BLOCK[1], inside, 0.0),
            tl.load(scales + high // BLOCK[1], inside, 0.0),
        )
    return w, first, second


@triton.jit
def _fp4_inputs(byte, KIND: tl.constexpr):
    """The inputs of a byte's low and high nibbles, in each of the two layouts."""
    low = byte // 64 * 128 + byte % 64 if KIND == FP4 else 2 * byte
    return low, low + (64 if KIND == FP4 else 1)


@triton.jit
def _load_inputs(
    x, x_scales, runs, K: tl.constexpr, KIND: tl.constexpr, RUN: tl.constexpr, GROUP: tl.constexpr
):
    places = runs[None, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
    if KIND >= FP4:
        low, high = _fp4_inputs(places, KIND)
        first, second = (
            tl.load(x + low, low < K, 0.0).to(tl.float32),
            tl.load(x + high, high < K, 0.0).to(tl.float32),
        )
    else:
        first, second = tl.load(x + places, runs[None, :, None] < K // RUN, 0.0).to(tl.float32), 1.0
        if x_scales is not None:
            second = tl.load(x_scales + runs[None, :] * RUN // GROUP, runs[None, :] < K // RUN, 0.0)
    return first, second


@triton.jit
def _fp4_sums(codes, scales, x):
    """`codes` has an E2M1 value in the top four bits of each int16."""
    values = ((codes >> 3) & (-(2**15) | 7 << 9)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if scales.dtype == tl.uint8:
        scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.sum(values * x, axis=2) * FP4_GAIN * scales.to(tl.float32)


@triton.jit
def _sums(fetched, inputs, KIND: tl.constexpr):
    w, first, second = fetched
    if KIND >= FP4:
        codes = w.to(tl.int16)
        sums = _fp4_sums(codes << 12, first, inputs[0]) + _fp4_sums(codes << 8, second, inputs[1])
    else:
        sums = tl.sum(w.to(tl.float32) * inputs[0], axis=2) * (first * inputs[1])
    return sums


@triton.jit
def _finish(sums, weight, outputs, KIND: tl.constexpr):
    total = tl.sum(sums, axis=1)
    return total * tl.load(weight[2] + outputs) if KIND >= FP4 else total


@triton.jit(do_not_specialize=["rows_per_input"])
def gemv(
    x, x_scales, x_stride, rows_per_input, topk_ids, weight, up_weight, output, limit, N: tl.constexpr,
    K: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr, STRIDES: tl.constexpr, BLOCK_N: tl.constexpr,
    RUNS: tl.constexpr, RUN: tl.constexpr, INPUT_GROUPS: tl.constexpr, X_GROUP: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A step covers RUNS runs of RUN stored values. The next step's weights load while it multiplies."""
    STEPS: tl.constexpr = triton.cdiv((K + 127) // 128 * 64 if KIND >= FP4 else K, RUNS * RUN)
    # Gate and up follow the router directly. For `down`, the routing is two kernels old.
    EARLY: tl.constexpr = topk_ids is None or up_weight is None
    if not EARLY:
        pdl_wait(PDL)
    row, first_output = tl.program_id(1), tl.program_id(0) * BLOCK_N
    expert = tl.full((), 0, tl.int64) if topk_ids is None else tl.load(topk_ids + row).to(tl.int64)
    if expert < 0:
        pdl_wait(PDL and EARLY)
        return
    outputs = tl.minimum(first_output + tl.arange(0, BLOCK_N), N - 1)
    if N * K >= 2**31:
        outputs = outputs.to(tl.int64)
    runs = tl.arange(0, RUNS)
    first = select_expert(weight, expert, STRIDES)
    fetched = _fetch(first, outputs, runs, K, KIND, BLOCK, RUN)
    if up_weight is not None:
        second = select_expert(up_weight, expert, STRIDES)
        up_fetched = _fetch(second, outputs, runs, K, KIND, BLOCK, RUN)
    pdl_wait(PDL and EARLY)

    token, group = row // rows_per_input, first_output // (N // INPUT_GROUPS)
    x += token * x_stride + group * K
    if x_scales is not None:
        x_scales += (token * INPUT_GROUPS + group) * triton.cdiv(K, X_GROUP)
    sums = tl.zeros((BLOCK_N, RUNS), tl.float32)
    up_sums = tl.zeros_like(sums)
    for step in tl.static_range(STEPS):
        inputs = _load_inputs(x, x_scales, runs + step * RUNS, K, KIND, RUN, X_GROUP)
        current = fetched
        if step + 1 < STEPS:
            fetched = _fetch(first, outputs, runs + (step + 1) * RUNS, K, KIND, BLOCK, RUN)
        sums += _sums(current, inputs, KIND)
        if up_weight is not None:
            current = up_fetched
            if step + 1 < STEPS:
                up_fetched = _fetch(second, outputs, runs + (step + 1) * RUNS, K, KIND, BLOCK, RUN)
            up_sums += _sums(current, inputs, KIND)

    result = _finish(sums, first, outputs, KIND)
    if up_weight is not None:
        result = swiglu(result, _finish(up_sums, second, outputs, KIND), limit)
    columns = first_output + tl.arange(0, BLOCK_N)
    tl.store(output + row * N + columns, result, columns < N)
