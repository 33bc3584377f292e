"""The boundaries of residuals with several streams, against their references."""

import pytest
import torch

from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, TritonGatedHc
from moeserve_kernels.ops.residual.mhc import MHC, TritonMhc
from tests.support.hyper_connections import gated_spec, mhc_spec, random

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("channels", "lagging", "format", "rounds"),
    [
        (128, False, Fp8Format(128, True), 2),
        (128, True, None, 2),
        pytest.param(4096, False, Fp8Format(128, True), 20, marks=gpu),
        pytest.param(5120, True, Fp8Format(128, True), 20, marks=gpu),
    ],
)
def test_mhc_matches(target, channels, lagging, format, rounds, monkeypatch):
    if target.device.type == "cpu":  # so that the interpreter reaches both tiles soon
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.FEW_TOKENS", 1)
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.triton_mhc.FEW_TOKENS", 4)
    spec = mhc_spec(target, channels, lagging, format, rounds)
    assert mismatch(MHC, TritonMhc(spec, target), spec) is None


@pytest.mark.parametrize("shape", [(2, 128, 24), pytest.param((4, 2560, 320), marks=gpu)])
def test_gated_hyper_connections_match(target, shape):
    spec = gated_spec(target, *shape)
    assert mismatch(GATED_HC, TritonGatedHc(spec, target), spec) is None


@gpu
@pytest.mark.parametrize("kind", ["mhc", "lagging", "gated"])
def test_tokens_past_two_billion_values_equal_the_first(target, kind):
    channels, period = 2560, 200
    tokens = (2**31 // (4 * channels) // period + 2) * period
    streams = random(target, 0, period, 4, channels).bfloat16().repeat(tokens // period, 1, 1)
    output = streams[:, 0].flip(1)
    if kind == "gated":
        logits = streams[:, :, 0].float()
        results = TritonGatedHc(gated_spec(target, 4, channels, 320), target)(streams, (output, logits))[1:]
    else:
        mix = streams[:, :, :6].mT.float().sigmoid().contiguous()
        results = TritonMhc(mhc_spec(target, channels, kind == "lagging"), target)(streams, output, mix)
    for result in results:
        torch.testing.assert_close(as_seen(result[-period:]), as_seen(result[:period]), rtol=0, atol=0)
