"""The self-check that every kernel must pass before it serves."""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import NoKernelError, Selector, excess_error
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format, as_seen, quantize_rows
from moeserve_kernels.ops.gemm import LINEAR, LinearSpec
from moeserve_kernels.ops.gemm.triton_linear import TritonLinear
from moeserve_kernels.ops.moe.experts import EXPERTS
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from tests.kernels.test_experts import experts_spec


class Sound(TritonLinear):
    name = "sound"
    largest_probe = 32


class MisreadsScales(Sound):
    name = "faulty"

    def __init__(self, spec, target):
        super().__init__(LinearSpec(replace(spec.weight, scales=spec.weight.scales.flip(1))), target)


class SpoilsOneRowOfLargerBatches(Sound):
    name = "faulty"

    def __call__(self, rows):
        output = super().__call__(rows)
        output[21:22] = 0
        return output


class GivesNan(Sound):
    name = "faulty"

    def __call__(self, rows):
        output = super().__call__(rows)
        output[0, 0] = torch.nan
        return output


class FailsToLaunch(Sound):
    name = "faulty"

    def __call__(self, rows):
        raise RuntimeError("out of resources")


@pytest.fixture
def spec(target):
    return LinearSpec(random_weight("fp8", 64, 256, device=target.device))


@pytest.mark.parametrize("faulty", [MisreadsScales, SpoilsOneRowOfLargerBatches, GivesNan, FailsToLaunch])
def test_a_faulty_kernel_is_named_and_gives_way(target, spec, faulty):
    selector = Selector(target)
    assert type(selector.build(replace(LINEAR, kernels=(faulty, Sound)), spec)) is Sound
    [choice] = selector.choices.values()
    assert list(choice.failed) == ["faulty"]


def test_a_forced_kernel_that_fails_stops_the_start(target, spec):
    with pytest.raises(NoKernelError, match=r"linear .*faulty: RuntimeError: out of resources"):
        Selector(target, {"linear": "faulty"}).build(replace(LINEAR, kernels=(FailsToLaunch, Sound)), spec)


def test_an_unknown_kernel_lists_the_known_ones(target, spec):
    with pytest.raises(NoKernelError, match=r"choose from .*cublas, hopper"):
        Selector(target, {"linear": "marlin"}).build(LINEAR, spec)


@pytest.mark.gpu
def test_a_fault_in_the_hopper_experts_falls_back_to_triton(target, monkeypatch):
    spec = experts_spec("nvfp4", 16, 768, 2048, 8, target.device)
    if reason := HopperExperts.refusal(spec, target):
        pytest.skip(reason)
    swapped = (12,), (0,), (2, 6), (2, 8)  # two rows change places
    monkeypatch.setattr("moeserve_kernels.ops.gemm.hopper_layout.ROTATIONS", swapped)
    selector = Selector(target)
    assert selector.build(EXPERTS, spec).name == "triton"
    assert [list(choice.failed) for choice in selector.choices.values()] == [["hopper"]]


@pytest.mark.parametrize("tokens", [80, 1500])
def test_one_lost_row_is_seen_among_many_with_fp8s_error(tokens):
    truth = probe_rows(Target(torch.device("cpu")).exact(), tokens, 256)
    reference = as_seen(quantize_rows(truth, Fp8Format()))
    ours = as_seen(quantize_rows(truth * 1.01, Fp8Format())) / 1.01
    assert excess_error(ours, reference, truth) is None
    for row in range(0, tokens, tokens // 20):
        assert excess_error(ours.index_fill(0, torch.tensor(row), 0), reference, truth)
