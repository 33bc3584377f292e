import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, quantize_rows
from moeserve_kernels.ops.residual.norm import NORM, Norm, NormSpec
from moeserve_kernels.ops.residual.norm.triton_norm import TritonNorm
from tests.support.matching import assert_matches


def norm_spec(target, channels, format=None):
    return NormSpec(probe_rows(target, channels, seed=9).float(), 1e-6, format)


@pytest.mark.parametrize(
    ("channels", "format"), [(64, None), (320, Fp8Format()), (2048, Fp8Format()), (7168, Fp8Format(32, True))]
)
def test_matches(target, channels, format):
    spec = norm_spec(target, channels, format)
    assert mismatch(NORM, TritonNorm(spec, target), spec) is None


def test_takes_a_slice_of_wider_rows(target):
    spec = norm_spec(target, 96)
    assert_matches(TritonNorm, Norm, spec, target, lambda k: k(probe_rows(k.target, 3, 160)[:, 32:128]))


def test_fused_quantisation_equals_quantising_afterwards(target):
    rows = TritonNorm(norm_spec(target, 384, Fp8Format()), target)(probe_rows(target, 4, 384))
    expected = quantize_rows(rows.plain, rows.format)
    assert torch.equal(rows.dequantize(), expected.dequantize())
