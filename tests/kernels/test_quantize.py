"""Weight and activation quantisers, against what llm-compressor and ModelOpt make of the same matrix."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from moeserve_kernels.formats.activations import Fp8Format, quantize_rows
from moeserve_kernels.formats.quantize import pack_e2m1, quantize_fp8, quantize_mxfp4, quantize_nvfp4
from moeserve_kernels.formats.weights import Fp4Weight
from moeserve_kernels.ops.gemm.reference import round_to_nvfp4


@pytest.fixture
def official(device):
    return load_file(Path(__file__).parents[1] / "fixtures/official/rounding.safetensors", device)


def assert_same_codes(ours, theirs):
    """A value on a tie may fall either way, since dividing and multiplying by a reciprocal round apart."""
    steps = (ours.view(torch.uint8).int() - theirs.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() < 0.005


def nibbles(packed):
    codes = torch.stack((packed & 15, packed >> 4))
    return codes * (codes != 8)  # minus zero is zero


def test_fp8_activations_match_llm_compressor(official):
    rows = quantize_rows(official["input"], Fp8Format(128))
    torch.testing.assert_close(rows.scales, official["fp8_groups.scales"], rtol=1e-6, atol=0)
    assert_same_codes(rows.values, official["fp8_groups.values"])


def test_nvfp4_activations_match_modelopt(official):
    scale = official["nvfp4.global_scale"]
    theirs = Fp4Weight(official["nvfp4.packed"], official["nvfp4.scales"], scale.expand(24)).dequantize()
    differing = ~torch.isclose(round_to_nvfp4(official["input"], float(scale)), theirs, rtol=1e-5, atol=0)
    assert differing.float().mean() < 0.005


@pytest.mark.parametrize(("peak", "scale"), [(448, 1), (449, 2), (447, 1), (224, 0.5), (1, 2**-8)])
def test_power_of_two_scales_round_up(peak, scale):
    x = torch.linspace(-peak, peak / 3, 128)[None]
    assert quantize_rows(x, Fp8Format(128, power_of_two=True)).scales.item() == scale
    assert quantize_fp8(x, power_of_two=True).scales.item() == scale


def test_fp8_weights_match_modelopt(official):
    weight = quantize_fp8(official["input"])
    torch.testing.assert_close(weight.scales, official["fp8_blocks.scales"], rtol=1e-6, atol=0)
    assert_same_codes(weight.values, official["fp8_blocks.values"])


def test_nvfp4_weights_match_modelopt(official):
    weight = quantize_nvfp4(official["input"])
    torch.testing.assert_close(
        weight.row_scales, official["nvfp4.global_scale"].expand(24), rtol=1e-6, atol=0
    )
    assert torch.equal(weight.scales.float(), official["nvfp4.scales"].float())
    assert_same_codes(nibbles(weight.packed), nibbles(official["nvfp4.packed"]))


def test_e2m1_ties_go_to_the_even_code():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 5.01, 100.0, -0.26, -2.51, -6.0])
    codes = [0, 2, 2, 4, 4, 6, 6, 7, 7, 9, 13, 15]
    assert pack_e2m1(values).tolist() == [
        low + 16 * high for low, high in zip(codes[::2], codes[1::2], strict=True)
    ]


@pytest.mark.parametrize(
    ("quantize", "error"), [(quantize_fp8, 0.03), (quantize_nvfp4, 0.1), (quantize_mxfp4, 0.13)]
)
def test_each_matrix_of_a_stack_is_scaled_alone(quantize, error, device):
    matrix = torch.randn(200, 160, generator=torch.Generator().manual_seed(0)).to(device)
    tiny, huge, zero = quantize(torch.stack((matrix / 2**16, matrix * 2**16, matrix * 0))).dequantize()
    assert torch.equal(tiny * 2**32, huge) and not zero.any()
    assert (huge / 2**16 - matrix).norm() / matrix.norm() < error
