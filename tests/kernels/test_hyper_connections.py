"""The boundaries of residuals with several streams, against their references."""

import pytest
import torch

from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.formats.activations import Fp8Format, as_seen
from moeserve_kernels.ops.residual.causal_conv import CAUSAL_CONV, CausalConvSpec, TritonCausalConv
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedUpdate
from moeserve_kernels.ops.residual.mhc import MHC
from moeserve_kernels.runtime.cuda import launch
from tests.support.cuda_emulator import EmulatedKernel
from tests.support.hyper_connections import gated_spec, mhc_spec, random

gpu = pytest.mark.gpu
UE8M0 = Fp8Format(128, True)


@pytest.fixture(params=["hopper", "triton"])
def build(request, target, monkeypatch):
    if target.device.type == "cpu":  # the probes then reach the kernels for many tokens sooner
        monkeypatch.setattr(launch, "LoadedKernel", EmulatedKernel)
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.FEW_TOKENS", 0)
        monkeypatch.setattr("moeserve_kernels.ops.residual.mhc.hopper_mhc.FEW_TOKENS", 4)

    def build(operation, spec):
        (kernel,) = (kernel for kernel in operation.kernels if kernel.name == request.param)
        if request.param == "hopper" and target.capability != 90:
            pytest.skip("needs Hopper")
        assert kernel.refusal(spec, target) is None
        return kernel(spec, target)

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
    assert mismatch(MHC, build(MHC, spec), spec) is None


@pytest.mark.parametrize("shape", [(4, 128, 64), pytest.param((4, 2560, 320), marks=gpu)])
def test_gated_hyper_connections_match(target, build, shape):
    spec = gated_spec(target, *shape, Fp8Format())
    assert mismatch(GATED_HC, build(GATED_HC, spec), spec) is None


@gpu
@pytest.mark.parametrize("kind", ["mhc", "lagging", "gated"])
def test_tokens_past_two_billion_values_equal_the_first(target, build, kind):
    channels, period = 2560, 256
    tokens = (2**31 // (4 * channels) // period + 2) * period
    streams = random(target, 0, period, 4, channels).bfloat16().repeat(tokens // period, 1, 1)
    output = streams[:, 0].flip(1)
    if kind == "gated":
        kernel = build(GATED_HC, gated_spec(target, 4, channels, 320))
        normed = kernel.normalize(streams, GatedUpdate(output, output[:, :4]))
        del streams
        results = [normed, kernel.merge(normed, output[:, :320])]
    else:
        mix = streams[:, :, :6].mT.float().sigmoid().contiguous()
        results = build(MHC, mhc_spec(target, channels, kind == "lagging"))(streams, output, mix)
    for result in results:
        assert torch.equal(as_seen(result[-period:]), as_seen(result[:period]))


@pytest.mark.parametrize("channels", [200, pytest.param(10240, marks=gpu)])
def test_the_ngrams_convolution_matches(target, channels):
    spec = CausalConvSpec(random(target, 9, 4, channels), dilation=3, drafts=2)
    assert mismatch(CAUSAL_CONV, TritonCausalConv(spec, target), spec) is None
