from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.ops.moe.routing import ROUTER, Router, RouterSpec, RoutingRule
from moeserve_kernels.ops.moe.routing.cuda_router import CudaRouter
from moeserve_kernels.ops.moe.routing.triton_router import TritonRouter
from moeserve_kernels.ops.moe.shared_gate import SHARED_GATE, SharedGateSpec

RULES = {
    "qwen3": (128, RoutingRule(8), False),
    "deepseek-v2": (160, RoutingRule(6, "softmax", False, 16.0, 8, 3, "max"), False),
    "deepseek-v3": (256, RoutingRule(8, "sigmoid", True, 2.5, 8, 4), True),
    "kimi": (384, RoutingRule(8, "sigmoid", True, 2.8), True),
    "deepseek-v4": (48, RoutingRule(6, "sqrtsoftplus", True, 1.5), True),
    "llama4": (16, RoutingRule(1, "sigmoid", False), False),
}


def router_spec(target, family, channels=128):
    experts, rule, biased = RULES[family]
    weight = probe_rows(target, experts, channels, seed=1) * 2 ** -(channels.bit_length() // 2)
    return RouterSpec(weight, rule, probe_rows(target, experts, seed=2).float() / 4 - 1 if biased else None)


@pytest.fixture(params=[TritonRouter, CudaRouter], ids=lambda kernel: kernel.name)
def kernel(request):
    if request.param is CudaRouter:
        request.getfixturevalue("cuda_kernels")
    return request.param


def both(kernel, target, spec, x, live, chosen=None):
    live = torch.tensor(live, dtype=torch.int32, device=target.device)
    return (router(spec, target)(x, live, chosen) for router in (kernel, Router))


@pytest.mark.parametrize("family", RULES)
def test_chooses_the_reference_experts_and_weights(kernel, target, family):
    ours, expected = both(
        kernel, target, router_spec(target, family), probe_rows(target, 6, 128), [1, 2, 0, 4, 5, 6]
    )
    assert torch.equal(ours.experts, expected.experts)
    assert ours.experts[2].eq(-1).all()
    torch.testing.assert_close(ours.weights, expected.weights, rtol=1e-4, atol=1e-7)


def test_prefetching_leaves_the_routing_alone(kernel, target):
    router, x = kernel(router_spec(target, "qwen3"), target), probe_rows(target, 6, 128)
    live = torch.ones(6, dtype=torch.int32, device=target.device)
    expected = router(x, live)
    router.likely_reads = lambda _: live.new_zeros(400, 64).view(torch.uint8)[::2]
    assert all(map(torch.equal, router(x, live), expected))


def test_a_shared_expert_is_every_live_tokens_last(kernel, target):
    x, gate = probe_rows(target, 3, 128), probe_rows(target, 128, seed=3) / 8
    spec = router_spec(target, "qwen3")
    _, without = both(Router, target, spec, x, [1, 0, 1])
    for routing in both(kernel, target, replace(spec, shared_gate=gate), x, [1, 0, 1]):
        assert torch.equal(routing.experts[:, :-1], without.experts)
        assert routing.experts[:, -1].tolist() == [128, -1, 128]
        expected = torch.cat((without.weights, (x.float() @ gate.float()).sigmoid()[:, None]), dim=1)
        torch.testing.assert_close(routing.weights[::2], expected[::2], rtol=1e-4, atol=1e-7)


def test_the_gate_of_a_shared_expert_that_runs_apart(target):
    spec = SharedGateSpec(probe_rows(target, 2560).float() / 50)
    assert mismatch(SHARED_GATE, SHARED_GATE.kernels[0](spec, target), spec) is None


def test_given_experts_replace_the_choice(kernel, target):
    chosen = torch.tensor([[5, 47, 0, 9, 3, 30], [7, 1, 7, 2, 3, 4]], dtype=torch.int32, device=target.device)
    spec, x = router_spec(target, "deepseek-v4"), probe_rows(target, 2, 128)
    ours, expected = both(kernel, target, spec, x, [1, 1], chosen)
    assert ours.experts.tolist() == [[5, 47, 0, 9, 3, 30], [-1, 1, 7, 2, 3, 4]]
    torch.testing.assert_close(ours.weights[0], expected.weights[0], rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", ["qwen3", "deepseek-v2", "deepseek-v3"])
def test_nan_scores_still_give_distinct_experts_in_range(kernel, target, family):
    spec = router_spec(target, family)
    ours, _ = both(kernel, target, spec, probe_rows(target, 1, 128) * torch.nan, [1])
    chosen = set(ours.experts[0].tolist())
    assert len(chosen) == spec.rule.top_k
    assert chosen <= set(range(len(spec.weight)))


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v2"])
def test_ties_go_to_the_lower_expert_and_leave_nothing_for_the_next_call(kernel, target, family):
    spec = router_spec(target, family)
    router, x = kernel(spec, target), probe_rows(target, 2, 128)
    live = torch.ones(2, dtype=torch.int32, device=target.device)
    assert router(x * 0, live).experts.tolist() == [list(range(spec.rule.top_k))] * 2
    assert torch.equal(router(x, live).experts, Router(spec, target)(x, live).experts)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "channels"), [("qwen3", 2048), ("deepseek-v3", 7168), ("kimi", 7168), ("deepseek-v4", 4096)]
)
def test_real_shapes(kernel, target, family, channels):
    spec = router_spec(target, family, channels)
    if family == "qwen3":
        spec = replace(spec, shared_gate=probe_rows(target, channels, seed=3) / 64)
    assert mismatch(ROUTER, kernel(spec, target), spec) is None
