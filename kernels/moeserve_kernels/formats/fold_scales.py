"""Turns FP8 weights with fine power-of-two scales, such as DeepSeek V4.1's 32x32, into 128x128 blocks.

A GEMM must leave the tensor cores to apply each scale along K, so fine scales are several times slower. But a
power of two can move from a scale into the exponents of its values. That is exact, except for values that
become subnormal: under 2^-14 of their new block's range, they may lose their last bits.
"""

from dataclasses import replace

import torch
from torch.nn.functional import pad

from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.formats.weights import Fp8Weight, Weight

BLOCK = 128
# The most that any row or column may change, relative to its norm. FP8 tensor cores keep about as many bits
# of a sum, and a BF16 result keeps five fewer.
LARGEST_CHANGE = 2.0**-13
VALUES_AT_ONCE = 2**23  # bounds the float32 temporaries


def fold_scales(*weights: Weight) -> tuple[Weight, ...]:
    """Folds all of the weights, or none if one cannot be folded or would change too much."""
    folded = [_folded(weight) for weight in weights]
    sound = tuple(weight for weight in folded if weight is not None)
    return sound if len(sound) == len(weights) else weights


def _folded(weight: Weight) -> Fp8Weight | None:
    if not (isinstance(weight, Fp8Weight) and weight.power_of_two_inputs and len(weight.shape) == 2):
        return None
    if weight.block == (BLOCK, BLOCK) or BLOCK % weight.block[0] or BLOCK % weight.block[1]:
        return None
    down, across = (BLOCK // size for size in weight.block)
    fine = pad(weight.scales, (0, -weight.scales.shape[1] % across, 0, -len(weight.scales) % down))
    scales = fine.unflatten(1, (-1, across)).unflatten(0, (-1, down)).amax(dim=(1, 3))
    folded = replace(weight, values=torch.empty_like(weight.values), scales=scales, block=(BLOCK, BLOCK))
    if weight.values.is_meta:  # a preview has no values to check
        return folded

    outputs, inputs = weight.shape
    spread = scales.repeat_interleave(BLOCK, dim=1)[:, :inputs]
    column_slack, rows_fit = scales.new_zeros(inputs), []
    for part in torch.arange(outputs, device=scales.device).split(max(VALUES_AT_ONCE // inputs, 1)):
        rows = slice(int(part[0]), int(part[-1]) + 1)
        by_row = Fp8Weight(weight.values[rows], weight.scales[part // weight.block[0]], (1, weight.block[1]))
        exact, scale = by_row.dequantize(), spread[part // BLOCK]
        folded.values[rows] = (exact / scale).to(FP8)
        slack = (LARGEST_CHANGE * exact).square() - (folded.values[rows].float() * scale - exact).square()
        column_slack += slack.sum(dim=0)
        rows_fit.append(slack.sum(dim=1) >= 0)
    return folded if torch.cat([*rows_fit, column_slack >= 0]).all() else None
