"""The two kernels that run routed experts and a gated shared one for up to four tokens."""

from dataclasses import replace

import pytest
import torch

from moeserve.engine.runner.roofline import WeighingSelector
from moeserve.layers.builder import Builder
from moeserve.layers.moe import with_gated_shared_expert
from moeserve.loader.preview import held_bytes
from moeserve.parallel.mesh import Meshes
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import DenseWeight, Fp8Weight
from moeserve_kernels.ops.moe.few_tokens import (
    FEW_TOKEN_EXPERTS,
    FewTokenExperts,
    HopperFewTokenExperts,
    hopper_few_tokens,
)
from moeserve_kernels.ops.moe.routing import Routing, RoutingRule
from tests.support.matching import assert_matches
from tests.support.qwen import few_token_spec

gpu, slow = pytest.mark.gpu, pytest.mark.slow
# Experts, their width, the hidden size and top-k.
SHAPES = [
    pytest.param((35, 512, 512, 2), marks=slow, id="small"),
    pytest.param((41, 512, 512, 10), marks=slow, id="top 10"),
    pytest.param((64, 640, 2560, 10), marks=gpu, id="Flash-Next's slice"),
    pytest.param((512, 640, 2560, 10), marks=gpu, id="Flash-Next"),
]


@pytest.fixture
def card(target, hopper, monkeypatch):
    """A CTA takes at most seven of the shared expert's channels."""
    monkeypatch.setattr(hopper_few_tokens, "LEAST_FILL", 0)
    return replace(target, num_sms=max(target.num_sms, 75))


@pytest.mark.parametrize("shape", SHAPES)
def test_it_passes_the_self_check(card, shape):
    spec = few_token_spec(card, *shape)
    assert mismatch(FEW_TOKEN_EXPERTS, HopperFewTokenExperts(spec, card), spec) is None


@pytest.mark.parametrize("shape", SHAPES)
def test_any_overlap_matches_and_padding_reaches_no_other_token(card, shape):
    count, _, hidden_size, top_k = shape
    apart = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: 4 * top_k].view(4, top_k)
    nowhere = torch.full((top_k,), -1)
    routings = [*apart], [apart[0]] * 3, [apart[1], nowhere, apart[1].flip(0), apart[2]], [nowhere] * 2

    def run(experts):
        outputs = []
        for ids in map(torch.stack, routings):
            ids, x = ids.int().to(card.device), probe_rows(experts.target, len(ids), hidden_size)
            padding = (ids[:, 0] < 0) & (len(ids) > 2)
            x[padding] = torch.nan
            weights = probe_rows(experts.target, *ids.shape, seed=1).float().sigmoid()
            outputs.append(experts(x, Routing(ids, weights))[~padding])
        return torch.cat(outputs)

    assert_matches(HopperFewTokenExperts, FewTokenExperts, few_token_spec(card, *shape), card, run)


def test_it_serves_flash_next_on_a_whole_card_unless_deterministic(target):
    card = replace(target, device=torch.device("cpu"), capability=90, num_sms=132)
    spec = few_token_spec(card, 1, 640, 2560, 10)
    assert HopperFewTokenExperts.refusal(spec, card) is None
    assert HopperFewTokenExperts.refusal(spec, replace(card, deterministic=True))
    assert HopperFewTokenExperts.refusal(spec, replace(card, num_sms=78))
    assert HopperFewTokenExperts.refusal(spec, replace(card, num_sms=120))  # too little shared memory


class UnloadedWeights:
    """FP8 experts, and all else in BF16."""

    def tensor(self, name, shape, dtype, rows):
        return torch.empty(shape, dtype=dtype, device="meta")

    def linear(self, name, shape, rows, columns):
        return DenseWeight(self.tensor(name, shape, torch.bfloat16, rows))

    def experts(self, name, count, shape, held, rows):
        def stack(outputs, inputs):
            values = self.tensor(name, (count, outputs, inputs), torch.float8_e4m3fn, rows)
            return Fp8Weight(values, values.new_empty(count, outputs // 128, inputs // 128).float())

        return stack(*shape), stack(*shape), stack(*reversed(shape))


def unloaded_layer(**traits):
    """Flash-Next's, as `moeserve inspect` builds it."""
    selector = WeighingSelector(Target(torch.device("meta"), capability=90, num_sms=132, **traits))
    build = Builder(UnloadedWeights(), selector, Meshes(), 16, 64)
    return with_gated_shared_expert(build, 512, 2560, 640, 640, RoutingRule(10)), selector


def test_a_layer_neither_holds_nor_weighs_its_weights_twice(monkeypatch):
    layer, selector = unloaded_layer()
    assert isinstance(layer.few_tokens, HopperFewTokenExperts)
    monkeypatch.setattr(HopperFewTokenExperts, "refusal", lambda *_: "is left out")
    without, other = unloaded_layer()
    assert (selector.dense_bytes, selector.expert_bytes) == (other.dense_bytes, other.expert_bytes)
    assert held_bytes(layer, "meta") - held_bytes(without, "meta") < 2**16


@pytest.mark.parametrize("trait", ["deterministic", "portable"])
def test_a_layer_keeps_to_the_separate_kernels(trait):
    assert unloaded_layer(**{trait: True})[0].few_tokens is None
