"""The kernels for one to a few tokens: the dense GEMV, and the mixture of experts in one launch.

The emulator runs one CTA at a time, so there the first CTA adopts every share.
"""

from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.activations import in_format
from moeserve_kernels.ops.gemm import LINEAR, Linear, LinearSpec, hopper_linear
from moeserve_kernels.ops.gemm.hopper_linear import HopperLinear
from moeserve_kernels.ops.moe.experts import ExpertsSpec
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.ops.moe.persistent import (
    PERSISTENT_MOE,
    HopperPersistentMoe,
    PersistentMoe,
    PersistentMoeSpec,
    hopper_persistent,
)
from moeserve_kernels.ops.moe.routing import RouterSpec, RoutingRule
from moeserve_kernels.ops.moe.routing.cuda_router import CudaRouter
from moeserve_kernels.ops.residual.norm.reference import probe_norm
from tests.kernels.test_experts import experts_spec
from tests.kernels.test_gemm import fill_free_memory_with_nan, with_outliers
from tests.support.matching import assert_matches

pytestmark = pytest.mark.usefixtures("hopper")
SLOW = pytest.mark.slow


def moe_spec(target, format, experts, width, hidden_size, rule, shared=False, biased=False, limit=None):
    rows = probe_rows(target, experts + 1, hidden_size, seed=1) * 2 ** -(hidden_size.bit_length() // 2)
    bias = probe_rows(target, experts, seed=2).float() / 4 if biased else None
    route = RouterSpec(rows[:-1], rule, bias, rows[-1] if shared else None)
    spec = replace(
        experts_spec(format, experts + shared, width, hidden_size, route.width, target.device), limit=limit
    )
    return PersistentMoeSpec(CudaRouter(route, target), HopperExperts(spec, target), spec)


@pytest.mark.parametrize(
    ("format", "tokens", "shared"),
    [
        ("fp8", 1, True),
        ("nvfp4", 3, False),
        pytest.param("mxfp4", 2, False, marks=SLOW),
        pytest.param("fp8-channel", 4, False, marks=SLOW),
    ],
)
def test_persistent_moe(target, monkeypatch, format, tokens, shared):
    monkeypatch.setattr(hopper_persistent, "PATIENCE", 0)
    target = replace(target, num_sms=7)
    spec = moe_spec(target, format, 9, 384, 640, RoutingRule(2), shared)

    def run(moe):
        live = torch.tensor([1, 0, 2, 3][:tokens], dtype=torch.int32, device=target.device)
        x = probe_rows(moe.target, 2, tokens, 640)
        pending = probe_norm(moe.target, x[0])
        # The third launch uses the first one's mailbox again.
        return torch.cat([moe(pending, live), moe(x[1], live, shared=(x[0] / 64).clone), moe(x[0], live)])

    assert_matches(HopperPersistentMoe, PersistentMoe, spec, target, run)


@pytest.mark.parametrize(
    "format", ["fp8", pytest.param("nvfp4", marks=SLOW), pytest.param("fp8-channel", marks=SLOW)]
)
def test_dense(target, format):
    spec = LinearSpec(random_weight(format, 120, 2048, device=target.device), follows_norm=True)

    def run(linear):
        x = with_outliers(linear.target, 5, 2048)
        assert type(linear) is Linear or linear.gemv.most_tokens
        return torch.cat(
            [
                linear(in_format(x, linear.input_format)),
                linear.after_norm(probe_norm(linear.target, x[:2])),
                linear.after_norm(probe_norm(linear.target, x[:1])),
                linear(in_format(x[:1], linear.input_format)),
            ]
        )

    assert_matches(HopperLinear, Linear, spec, replace(target, num_sms=4), run)


# Format, experts, width, hidden size, rule, and other options.
REAL_LAYERS = {
    "qwen3": ("fp8", 128, 768, 2048, RoutingRule(8), {}),
    "qwen3-nvfp4": ("nvfp4", 128, 768, 2048, RoutingRule(8), {}),
    "qwen3-tp2": ("fp8-channel", 128, 384, 2048, RoutingRule(8), {}),
    "qwen3.5": ("fp8", 256, 512, 2048, RoutingRule(8), {"shared": True}),
    "flash-next": ("fp8", 512, 640, 2560, RoutingRule(10), {}),
    "deepseek-like": (
        "mxfp4",
        64,
        256,
        4096,
        RoutingRule(8, "sigmoid", True, 2.5, 8, 4),
        {"biased": True, "limit": 1.5},
    ),
}


def real_spec(target, layer):
    *shape, options = REAL_LAYERS[layer]
    return moe_spec(target, *shape, **options)


def all_live(target, tokens):
    return torch.ones(tokens, dtype=torch.int32, device=target.device)


@pytest.mark.gpu
@pytest.mark.parametrize("layer", REAL_LAYERS)
def test_real_layers_pass_the_self_check(target, layer):
    spec = real_spec(target, layer)
    fill_free_memory_with_nan()
    assert HopperPersistentMoe.refusal(spec, target) is None
    assert mismatch(PERSISTENT_MOE, HopperPersistentMoe(spec, target), spec) is None


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("shape", [(5120, 2048), (2048, 4096)])
def test_real_projections_pass_the_self_check(target, format, shape):
    spec = LinearSpec(random_weight(format, *shape, device=target.device), follows_norm=True)
    linear = HopperLinear(spec, target)
    fill_free_memory_with_nan()
    assert linear.gemv.most_tokens
    assert mismatch(LINEAR, linear, spec) is None


@pytest.mark.gpu
def test_experts_that_lie_past_2_to_the_31(target, monkeypatch):
    weight = random_weight("fp8", 336, 2560, 2560, device=target.device)
    blocks = hopper_linear.lay_out(weight)
    monkeypatch.setattr(hopper_linear, "lay_out", lambda *_: blocks)
    experts, route = (
        ExpertsSpec(weight, weight, weight, top_k=2),
        RouterSpec(probe_rows(target, 336, 2560) / 64, RoutingRule(2)),
    )
    spec = PersistentMoeSpec(CudaRouter(route, target), HopperExperts(experts, target), experts)
    last = torch.tensor([[335, 330]], device=target.device)

    def run(moe):
        return moe(probe_rows(moe.target, 1, 2560), all_live(target, 1), last)

    assert_matches(HopperPersistentMoe, PersistentMoe, spec, target, run)


@pytest.mark.gpu
def test_ties_go_to_the_first_experts_and_nan_stays_in_its_row(target):
    spec = real_spec(target, "qwen3")
    spec.router.rows.zero_()
    moe, x, live = HopperPersistentMoe(spec, target), probe_rows(target, 2, 2048), all_live(target, 2)
    expected = moe(x, live, torch.arange(8, device=target.device).expand(2, -1))
    assert moe(x, live).equal(expected)
    x[1], live[1] = torch.nan, 0
    assert moe(x, live).equal(expected * live[:, None])


@pytest.mark.gpu
def test_launches_that_cannot_all_be_resident_give_the_same_bits(target):
    """One has more CTAs than the card holds, and they race on two streams. Inputs change at every launch."""
    spec = real_spec(target, "qwen3")
    xs, live = probe_rows(target, 40, 2, 2048), all_live(target, 2)

    def run(moe):
        norms = [replace(pending, update=x, new_residual=torch.empty_like(x)) for x in xs]
        return torch.stack([torch.cat((moe(norm, live), norm.new_residual)) for norm in norms])

    pending = probe_norm(target, xs[0])
    moes = [HopperPersistentMoe(spec, replace(target, num_sms=ctas)) for ctas in (target.num_sms, 200)]
    expected, _ = map(run, moes)
    torch.cuda.synchronize()
    results = []
    for moe in moes[::-1]:
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(run(moe))
    torch.cuda.synchronize()
    assert all(result.equal(expected) for result in results)
