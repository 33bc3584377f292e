# mypy: allow-untyped-defs
"""FlashAttention's online softmax, and the split-KV merge of flash-decoding.

A row's state is its `peak`, the highest base-2 score so far, and its `total`, the sum of exp2(score - peak).
The caller owns the two GEMMs, so these serve any layout of keys and values.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# The peak of a row that has seen no key. It is finite so that the row never computes inf - inf.
NO_PEAK = tl.constexpr(-1e30)
# FP16 weights go up to 2^14, not 1, which keeps the small ones of a long context out of its subnormal range.
FP16_HEADROOM = tl.constexpr(14.0)


@triton.jit
def start_softmax(zeros, sinks=None):
    """The peak and total of rows shaped as float32 `zeros`. A sink is a logit with no value, or -inf."""
    peak, total = zeros + NO_PEAK, zeros
    if sinks is not None:
        peak = tl.maximum(peak, sinks * LOG2_E)
        total = tl.exp2(sinks * LOG2_E - peak)
    return peak, total


@triton.jit
def softmax_step(scores, scale, peak, total, DTYPE: tl.constexpr = tl.bfloat16):
    """Take in [rows, keys] scores, which are -inf where masked and base-2 once multiplied by `scale` > 0.

    Returns their weights in DTYPE, the factor by which the output so far must shrink, and the new state.
    """
    highest = tl.max(scores, axis=1) * scale
    if tl.float16 == DTYPE:
        highest -= FP16_HEADROOM
    new_peak = tl.maximum(peak, highest)
    weights, rescale = tl.exp2(tl.fma(scores, scale, -new_peak[:, None])), tl.exp2(peak - new_peak)
    return weights.to(DTYPE), rescale, new_peak, tl.fma(total, rescale, tl.sum(weights, axis=1))


@triton.jit
def finish_softmax(peak, total):
    """The factor that normalises each row's output, and its natural log-sum-exp: 0 and -inf without keys."""
    return tl.where(total == 0, 0.0, 1 / total), (peak + tl.log2(total)) * (1 / LOG2_E)


@triton.jit
def merge_splits(outputs, lses, row, stride, count, DIM: tl.constexpr, AT_ONCE: tl.constexpr, first_shift=0):
    """Merge `count` splits of one head's attention. Returns float32 [1, DIM] and the log-sum-exp.

    Split i's normalised output is at row `row + i * stride` of `outputs` [rows, DIM], and its log-sum-exp at
    the same index of `lses`. Split 0 lies `first_shift` rows further on. AT_ONCE splits load together.
    """
    channels = tl.arange(0, DIM)[None, :]
    peak, total = start_softmax(tl.zeros((), tl.float32))
    merged = tl.zeros((1, DIM), tl.float32)
    for first in range(0, count, AT_ONCE):
        splits = first + tl.arange(0, AT_ONCE)[:, None]
        rows = tl.cast(row, tl.int64) + splits * stride + tl.where(splits == 0, first_shift, 0)
        lse = tl.load(lses + rows, splits < count, float("-inf"))
        output = tl.load(outputs + rows * DIM + channels, splits < count, 0.0).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(lse))
        weights, rescale = tl.exp(lse - new_peak), tl.exp(peak - new_peak)
        merged = merged * rescale + tl.sum(output * weights, axis=0, keep_dims=True)
        peak, total = new_peak, total * rescale + tl.sum(weights)
    return merged * tl.where(total == 0, 0.0, 1 / total), peak + tl.log(total)
