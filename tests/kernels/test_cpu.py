"""The CPU's kernels against the torch references."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core import selection
from moeserve_kernels.core.operation import relative_error
from moeserve_kernels.core.selection import Selector, mismatch
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.attention.gqa import ATTENTION, AttentionSpec
from moeserve_kernels.ops.attention.gqa.cpu import CpuAttention
from moeserve_kernels.ops.gemm import LINEAR, MLP, LinearSpec, MlpSpec
from moeserve_kernels.ops.gemm.cpu import CpuLinear, CpuMlp
from moeserve_kernels.ops.moe.experts import EXPERTS, Experts, ExpertsSpec
from moeserve_kernels.ops.moe.experts.cpu import CpuBf16Experts, CpuExperts
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.runtime import cpu, onednn

BF16 = Target(torch.device("cpu"))
EXACT = BF16.exact()
TARGETS = {"bf16": BF16, "float32": replace(BF16, dtype=torch.float32), "exact": EXACT}
needs_bf16 = pytest.mark.skipif(not onednn.takes_bfloat16(), reason="oneDNN has no BF16 on this CPU")


@pytest.fixture
def with_bf16(monkeypatch):
    """oneDNN emulates the instructions on any CPU with AVX-512."""
    monkeypatch.setattr(cpu, "multiplies_bfloat16", lambda: True)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def projections(format, *stack):
    shapes = ((128, 256), (128, 256), (256, 128))
    return [random_weight(format, *stack, *shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("bf16_instructions", [False, pytest.param(True, marks=needs_bf16)])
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


@needs_bf16
@pytest.mark.parametrize("seed", range(0, 15, 3))
def test_experts_round_no_more_than_the_reference_with_bf16_instructions(seed, with_bf16, monkeypatch):
    monkeypatch.setattr(selection, "ERROR_RATIO", 1.05)
    shapes = ((64, 128), (64, 128), (128, 64))
    weights = [random_weight("bf16", 4, *shape, seed=seed + i) for i, shape in enumerate(shapes)]
    spec = ExpertsSpec(*weights, top_k=2)
    assert mismatch(EXPERTS, CpuExperts(spec, BF16), spec) is None


@needs_bf16
@pytest.mark.parametrize(
    ("format", "limit", "target", "name"),
    [
        ("bf16", None, BF16, "cpu-bf16"),
        ("bf16", 1.5, BF16, "cpu"),
        ("fp8", None, BF16, "cpu"),
        ("bf16", None, EXACT, "cpu"),
    ],
)
def test_the_fused_experts_pass_the_self_check_where_they_apply(format, limit, target, name, with_bf16):
    selector = Selector(target)
    assert selector.build(EXPERTS, ExpertsSpec(*projections(format, 4), limit=limit, top_k=2)).name == name
    assert not any(choice.failed for choice in selector.choices.values())


@needs_bf16
@pytest.mark.parametrize("tokens", [0, 1, 16, 17, 300])
def test_a_packed_product_takes_any_rows(tokens, with_bf16):
    spec = LinearSpec(random_weight("bf16", 37, 51))
    x = torch.randn(tokens, 64).bfloat16()[:, 3:54]
    torch.testing.assert_close(CpuLinear(spec, BF16)(x), (x.float() @ spec.weight.dequantize().T).bfloat16())


@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_weights_outside_the_range_of_float16_stay_exact(size):
    spec = LinearSpec(DenseWeight((torch.randn(64, 64) * size).bfloat16()))
    assert mismatch(LINEAR, CpuLinear(spec, EXACT), spec) is None


@pytest.mark.parametrize(
    ("kernel", "target", "tolerance"),
    [(CpuExperts, EXACT, 1e-5), pytest.param(CpuBf16Experts, BF16, 2**-8, marks=needs_bf16)],
)
@pytest.mark.parametrize("tokens", [0, 1, 7, 300])
def test_experts_take_any_routing(tokens, kernel, target, tolerance):
    spec = ExpertsSpec(*projections("bf16", 9), top_k=3)
    chosen = torch.rand(tokens, 9).topk(3).indices.int()
    chosen[(chosen == 4) | (torch.rand(tokens, 3) < 0.2)] = -1
    x, shared = torch.randn(2, tokens, 256).to(target.dtype).float()
    x[(chosen < 0).all(dim=1)] = torch.nan
    routing = Routing(chosen, torch.rand(tokens, 3))
    actual = kernel(spec, target)(x, routing, lambda: shared)
    assert actual.shape == x.shape
    assert relative_error(actual, Experts(spec, EXACT)(x, routing, lambda: shared)) < tolerance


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
