"""Rescoring, which lets drafts come from a coarse copy of the output head."""

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.quantize import quantize_nvfp4
from moeserve_kernels.ops.step.rescoring import RESCORING, RescoringSpec
from moeserve_kernels.ops.step.rescoring.triton_rescoring import TritonRescoring


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(RescoringSpec(700, 576), marks=pytest.mark.slow),
        pytest.param(RescoringSpec(248320, 2560), marks=pytest.mark.gpu),
    ],
)
def test_it_passes_the_self_check(target, spec):
    assert mismatch(RESCORING, TritonRescoring(spec, target), spec) is None


def test_it_restores_the_best_token_where_four_bits_lose_it(target):
    weight, hidden = probe_rows(target, 1000, 64), probe_rows(target, 32, 64, seed=1)
    exact, rough = (hidden.float() @ w.T for w in (weight.float(), quantize_nvfp4(weight).dequantize()))
    assert not torch.equal(rough.argmax(dim=1), exact.argmax(dim=1))
    rescored = RESCORING.reference(RescoringSpec(1000, 64), target)(rough, hidden, weight)
    assert torch.equal(rescored.argmax(dim=1), exact.argmax(dim=1))
