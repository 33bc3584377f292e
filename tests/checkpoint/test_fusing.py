from dataclasses import replace
from itertools import product

import pytest
import torch

from moeserve.checkpoint.fusing import concatenate
from moeserve_kernels.formats.quantize import quantize_fp8, quantize_mxfp4, quantize_nvfp4
from moeserve_kernels.formats.weights import DenseWeight

INPUTS = 320
KINDS = {
    "dense": lambda matrix: DenseWeight(matrix.bfloat16()),
    "fp8 128": quantize_fp8,
    "fp8 32": lambda matrix: quantize_fp8(matrix, (32, 32)),
    "fp8 rows": lambda matrix: quantize_fp8(matrix, (1, INPUTS)),
    "nvfp4": quantize_nvfp4,
    "mxfp4": quantize_mxfp4,
}


def parts(kinds, rows):
    generator = torch.Generator().manual_seed(0)
    matrices = [torch.randn(count, INPUTS, generator=generator) * 5**i for i, count in enumerate(rows)]
    return [KINDS[kind](matrix) for kind, matrix in zip(kinds, matrices, strict=True)]


@pytest.mark.parametrize("rows", [(256, 200), (200, 256)])
@pytest.mark.parametrize("kinds", list(product(KINDS, KINDS)), ids=" and ".join)
def test_no_value_changes(kinds, rows):
    weights = parts(kinds, rows)
    fused = concatenate(weights)
    assert torch.equal(fused.dequantize(), torch.cat([weight.dequantize() for weight in weights]))
    if kinds[0][:3] == kinds[1][:3]:
        assert type(fused) is type(weights[0])


@pytest.mark.parametrize(("rows", "block"), [((256, 200), (128, 128)), ((200, 256), (1, 128))])
def test_blocks_are_kept_where_they_line_up(rows, block):
    assert concatenate(parts(["fp8 128"] * 2, rows)).block == block


@pytest.mark.parametrize(("scales", "fused"), [((0.5, 2.0), 2.0), ((0.5, None), None)])
def test_the_input_scale_must_suit_every_part(scales, fused):
    weights = [replace(w, input_scale=s) for w, s in zip(parts(["nvfp4"] * 2, (16, 16)), scales, strict=True)]
    assert concatenate(weights).input_scale == fused
