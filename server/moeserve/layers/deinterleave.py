"""Separates projections that a checkpoint stores interleaved, head by head."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from moeserve_kernels.formats.weights import DenseWeight, Fp8Weight, Weight


def deinterleave(weight: Weight, sizes: Sequence[int]) -> list[Weight]:
    """The rows of `weight` repeat in runs of these sizes. Gives one weight for each, its values unchanged."""

    def parts(rows: Tensor, unit: int = 1) -> list[Tensor]:
        runs = [size // unit for size in sizes]
        return [part.flatten(0, 1) for part in rows.unflatten(0, (-1, sum(runs))).split(runs, dim=1)]

    if isinstance(weight, DenseWeight):
        return [DenseWeight(values) for values in parts(weight.values)]
    if isinstance(weight, Fp8Weight):
        height = math.gcd(weight.block[0], *sizes)
        blocks = torch.arange(0, weight.shape[0], height, device=weight.scales.device) // weight.block[0]
        return [
            replace(weight, values=values, scales=scales, block=(height, weight.block[1]))
            for values, scales in zip(parts(weight.values), parts(weight.scales[blocks], height), strict=True)
        ]
    fields = zip(parts(weight.packed), parts(weight.scales), parts(weight.row_scales), strict=True)
    return [replace(weight, packed=p, scales=scales, row_scales=by_row) for p, scales, by_row in fields]
