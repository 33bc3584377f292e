"""The boundaries of residuals with several streams, against their references."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.ops.residual.causal_conv import CAUSAL_CONV, CausalConvSpec, TritonCausalConv
from moeserve_kernels.ops.residual.mhc import MHC
from moeserve_kernels.ops.residual.mhc.synthetic import mhc_spec

gpu = pytest.mark.gpu
UE8M0 = Fp8Format(128, True)


@pytest.fixture(params=MHC.kernels, ids=lambda kernel: kernel.name)
def build(request, target, cuda_kernels, monkeypatch):
    if target.device.type == "cpu":  # the probes then reach the kernels for many tokens sooner
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.FEW_TOKENS", 0)
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.cuda_mhc.FEW_TOKENS", 4)

    def build(spec, portable=False):
        own = replace(target, portable=portable)
        assert request.param.refusal(spec, own) is None
        return request.param(spec, own)

    return build


@pytest.mark.parametrize(
    ("channels", "lagging", "format", "rounds"),
    [
        (512, False, UE8M0, 3),
        (256, True, None, 2),
        pytest.param(4096, False, UE8M0, 20, marks=gpu),
        pytest.param(5120, True, UE8M0, 20, marks=gpu),
        pytest.param(7168, False, Fp8Format(), 20, marks=gpu),
    ],
)
def test_mhc_matches(target, build, channels, lagging, format, rounds):
    spec = mhc_spec(target, channels, lagging, format, rounds)
    assert mismatch(MHC, build(spec), spec) is None


@gpu
@pytest.mark.parametrize(("channels", "lagging"), [(4096, False), (5120, True)])
def test_mhc_matches_without_clusters(target, build, channels, lagging):
    spec = mhc_spec(target, channels, lagging, UE8M0)
    assert mismatch(MHC, build(spec, portable=True), spec) is None


@gpu
@pytest.mark.parametrize("lagging", [False, True])
def test_tokens_past_two_billion_values_equal_the_first(target, build, lagging):
    channels, period = 2560, 256
    tokens = (2**31 // (4 * channels) // period + 2) * period
    streams = probe_rows(target, period, 4, channels).bfloat16().repeat(tokens // period, 1, 1)
    output = streams[:, 0].flip(1)
    mix = streams[:, :, :6].mT.float().sigmoid().contiguous()
    results = build(mhc_spec(target, channels, lagging))(streams, output, mix)
    for result in results:
        assert torch.equal(as_seen(result[-period:]), as_seen(result[:period]))


@pytest.mark.parametrize("channels", [200, pytest.param(10240, marks=gpu)])
def test_the_ngrams_convolution_matches(target, channels):
    spec = CausalConvSpec(probe_rows(target, 4, channels, seed=9).float(), dilation=3, drafts=2)
    assert mismatch(CAUSAL_CONV, TritonCausalConv(spec, target), spec) is None
