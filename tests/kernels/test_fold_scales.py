import pytest
import torch

from moeserve_kernels.formats import fold_scales as folding
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.fold_scales import fold_scales
from moeserve_kernels.formats.quantize import quantize_fp8


def weight(change=lambda matrix: None, block=(32, 32), power_of_two=True):
    """Neighbouring blocks' scales differ by up to 8 times. The last 128-blocks are partial."""
    generator = torch.Generator().manual_seed(0)
    gains = torch.randint(4, (10, 13), generator=generator).exp2()
    matrix = torch.randn(320, 416, generator=generator) * gains.kron(torch.ones(32, 32))
    change(matrix)
    return quantize_fp8(matrix, block, power_of_two)


@pytest.mark.parametrize("block", [(32, 32), (1, 32)])
def test_only_values_that_become_subnormal_change(monkeypatch, block):
    monkeypatch.setattr(folding, "VALUES_AT_ONCE", 100 * 416)
    fine = weight(block=block)
    (folded,) = fold_scales(fine)
    assert folded.block == (128, 128) and folded.input_format == Fp8Format(128, True)
    changed = folded.dequantize() != fine.dequantize()
    assert folded.values.float()[changed].abs().max() <= 2**-6
    assert (folded.dequantize() - fine.dequantize()).norm() < 1e-5 * fine.dequantize().norm()


@pytest.mark.parametrize(
    "change",
    [lambda matrix: matrix[32:64].mul_(2**-14), lambda matrix: matrix[:, 32:64].mul_(2**-14)],
    ids=["small rows", "small columns"],
)
def test_weights_that_would_lose_precision_stay_as_they_are_with_their_partners(change):
    weights = weight(), weight(change)
    assert all(ours is given for ours, given in zip(fold_scales(*weights), weights, strict=True))


def test_other_scales_than_powers_of_two_are_left_alone():
    fine = weight(power_of_two=False)
    assert fold_scales(fine)[0] is fine
