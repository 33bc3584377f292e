"""Joins projections that share an input into one weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight


def concatenate(parts: Sequence[Weight], dtype: torch.dtype = torch.float32) -> Weight:
    """The parts' output rows, one after another, with every value unchanged.

    Parts of different kinds have no quantised form in common, so they are widened to `dtype`.
    """
    if len(dense := [part for part in parts if isinstance(part, DenseWeight)]) == len(parts):
        return DenseWeight(_rows([part.values for part in dense]))
    if len(fp8 := [part for part in parts if isinstance(part, Fp8Weight)]) == len(parts):
        return _concatenate_fp8(fp8)
    fp4 = [part for part in parts if isinstance(part, Fp4Weight)]
    if len(fp4) == len(parts) and len({part.group for part in fp4}) == 1:
        return _concatenate_fp4(fp4)
    return DenseWeight(_rows([part.dequantize().to(dtype) for part in parts]))


def _concatenate_fp8(parts: list[Fp8Weight]) -> Fp8Weight:
    """Where blocks differ, or a partial one is not the last, each scale is repeated over a finer grid."""
    inputs, height = parts[0].shape[-1], parts[0].block[0]
    if any(part.block[0] != height for part in parts) or any(part.shape[-2] % height for part in parts[:-1]):
        height = 1
    widths = {part.block[1] for part in parts}
    width = math.gcd(*(size for size in widths if size < inputs)) or parts[0].block[1]

    def regrid(part: Fp8Weight) -> Tensor:
        if part.block == (height, width):
            return part.scales
        rows = torch.arange(0, part.shape[-2], height, device=part.scales.device) // part.block[0]
        columns = torch.arange(0, inputs, width, device=part.scales.device) // part.block[1]
        return part.scales[..., rows[:, None], columns]

    values, scales = _rows([part.values for part in parts]), _rows([regrid(part) for part in parts])
    return Fp8Weight(values, scales, (height, width), any(part.power_of_two_inputs for part in parts))


def _concatenate_fp4(parts: list[Fp4Weight]) -> Fp4Weight:
    input_scales = [part.input_scale for part in parts if part.input_scale is not None]
    return Fp4Weight(
        _rows([part.packed for part in parts]),
        _rows([part.scales for part in parts]),
        torch.cat([part.row_scales for part in parts], dim=-1),
        max(input_scales) if len(input_scales) == len(parts) else None,
        power_of_two_inputs=all(part.power_of_two_inputs for part in parts),
    )


def _rows(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, dim=-2)
