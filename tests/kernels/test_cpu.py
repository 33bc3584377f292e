"""The CPU's kernels against the torch references."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from moeserve_kernels import cpu, selection
from moeserve_kernels.attention import ATTENTION, AttentionSpec
from moeserve_kernels.attention.cpu import CpuAttention
from moeserve_kernels.gemm import LINEAR, MLP, LinearSpec, MlpSpec
from moeserve_kernels.gemm.cpu import CpuLinear, CpuMlp
from moeserve_kernels.moe import EXPERTS, Experts, ExpertsSpec
from moeserve_kernels.moe.cpu import CpuExperts
from moeserve_kernels.operation import relative_error
from moeserve_kernels.rope import Rope
from moeserve_kernels.routing import Routing
from moeserve_kernels.selection import Selector, mismatch
from moeserve_kernels.synthetic import random_weight
from moeserve_kernels.target import Target
from moeserve_kernels.weights import DenseWeight

BF16 = Target(torch.device("cpu"))
EXACT = BF16.exact()
TARGETS = {"bf16": BF16, "float32": replace(BF16, dtype=torch.float32), "exact": EXACT}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def projections(format, *stack):
    shapes = ((128, 256), (128, 256), (256, 128))
    return [random_weight(format, *stack, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("bf16_instructions", [False, True])
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4"])
def test_products_match(format, target, bf16_instructions, monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", lambda: bf16_instructions)
    for operation, kernel, spec in [
        (LINEAR, CpuLinear, LinearSpec(random_weight(format, 200, 256))),
        (LINEAR, CpuLinear, LinearSpec(random_weight(format, 200, 256), float32_output=True)),
        (MLP, CpuMlp, MlpSpec(*projections(format), limit=1.5)),
        (EXPERTS, CpuExperts, ExpertsSpec(*projections(format, 4), limit=1.5, top_k=2)),
    ]:
        assert mismatch(operation, kernel(spec, target), spec) is None, kernel


@pytest.mark.parametrize("seed", range(0, 15, 3))
def test_experts_round_no_more_than_the_reference_with_bf16_instructions(seed, monkeypatch):
    monkeypatch.setattr(cpu, "multiplies_bfloat16", lambda: True)
    monkeypatch.setattr(selection, "ERROR_RATIO", 1.05)
    shapes = ((64, 128), (64, 128), (128, 64))
    weights = [random_weight("bf16", 4, *shape, seed=seed + i) for i, shape in enumerate(shapes)]
    spec = ExpertsSpec(*weights, top_k=2)
    assert mismatch(EXPERTS, CpuExperts(spec, BF16), spec) is None


@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_weights_outside_the_range_of_float16_stay_exact(size):
    spec = LinearSpec(DenseWeight((torch.randn(64, 64) * size).bfloat16()))
    assert mismatch(LINEAR, CpuLinear(spec, EXACT), spec) is None


@pytest.mark.parametrize("tokens", [0, 1, 7, 300])
def test_experts_take_any_routing(tokens):
    spec = ExpertsSpec(*projections("bf16", 9), top_k=3)
    chosen = torch.rand(tokens, 9).topk(3).indices.int()
    chosen[(chosen == 4) | (torch.rand(tokens, 3) < 0.2)] = -1
    x, shared = torch.randn(2, tokens, 256)
    x[(chosen < 0).all(dim=1)] = torch.nan
    routing = Routing(chosen, torch.rand(tokens, 3))
    actual = CpuExperts(spec, EXACT)(x, routing, lambda: shared)
    assert actual.shape == x.shape
    assert relative_error(actual, Experts(spec, EXACT)(x, routing, lambda: shared)) < 1e-5


def test_quantised_weights_stay_narrow_when_memory_is_short():
    selector = Selector(replace(EXACT, widen_weights=False))
    assert selector.build(LINEAR, LinearSpec(random_weight("fp8", 128, 128))).name == "reference"
    assert selector.build(LINEAR, LinearSpec(random_weight("bf16", 128, 128))).name == "cpu"


def test_a_kernel_lets_go_of_the_weights_it_was_given():
    spec = ExpertsSpec(*projections("bf16", 2), top_k=1)
    given = weakref.ref(spec.gate.values)
    experts = CpuExperts(spec, EXACT)
    del spec
    gc.collect()
    assert experts and given() is None


@pytest.mark.parametrize("target", [BF16, EXACT], ids=["bf16", "exact"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (3, 3)])
def test_attention_matches(heads, kv_heads, target):
    angles = torch.outer(torch.arange(256.0), torch.rand(16))
    rope = Rope(torch.cat((angles.cos(), angles.sin()), dim=1))
    spec = AttentionSpec(heads, kv_heads, 32, 0.2, 16, rope, tuple(torch.rand(2, 32) + 0.5))
    assert mismatch(ATTENTION, CpuAttention(spec, target), spec) is None
