from dataclasses import replace

import pytest
import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import mismatch
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.ops.gemm.base import ExpertGroups
from moeserve_kernels.ops.moe.experts import EXPERTS, Experts, ExpertsSpec
from moeserve_kernels.ops.moe.experts.fused import TritonExperts
from moeserve_kernels.ops.moe.experts.triton_grouping import group_by_expert
from moeserve_kernels.ops.moe.routing import Routing
from tests.kernels.test_gemm import fill_free_memory_with_nan
from tests.support.matching import assert_matches


def experts_spec(format, count, width, channels, top_k, device, **options):
    shapes = (width, channels), (width, channels), (channels, width)
    weights = (
        random_weight(format, count, *shape, device=device, seed=i, **options)
        for i, shape in enumerate(shapes)
    )
    return ExpertsSpec(*weights, top_k=top_k)


def skewed_routing(tokens, count, top_k, device):
    """The last experts are the busiest. Some picks, and one whole token, go nowhere."""
    generator = torch.Generator().manual_seed(tokens)
    popularity = 1 / torch.arange(count, 0, -1.0).expand(tokens, count)
    chosen = torch.multinomial(popularity, top_k, generator=generator).int()
    chosen[1::5, 0] = -1
    chosen[2:3] = -1
    return Routing(chosen.to(device), torch.rand(tokens, top_k, generator=generator).to(device))


def run_on(tokens, spec, shared=False):
    def run(kernel):
        count, _, channels = spec.gate.shape
        x = probe_rows(kernel.target, tokens, channels)
        return kernel(
            x, skewed_routing(tokens, count, spec.top_k, x.device), (lambda: x / 8) if shared else None
        )

    return run


@pytest.mark.parametrize("tokens", [1, 21, 140])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4"])
def test_matches(target, format, tokens):
    spec = experts_spec(format, 5, 96, 128, 3, target.device)
    assert_matches(TritonExperts, Experts, spec, target, run_on(tokens, spec, shared=tokens == 21))


@pytest.mark.parametrize(("top_k", "tokens"), [(6, 40), (9, 1100), (11, 40)])
def test_rows_are_sorted_by_expert(target, top_k, tokens):
    ids = skewed_routing(tokens, 13, top_k, target.device).experts
    groups = group_by_expert(ExpertGroups(ids), 13, target)
    for expert, (count, members) in enumerate(zip(groups.counts, groups.members, strict=True)):
        assert sorted(members[:count].tolist()) == (ids.flatten() == expert).nonzero().flatten().tolist()


def test_no_tokens(target):
    spec = experts_spec("fp8", 4, 128, 128, 2, target.device)
    routing = Routing(*(part[:0] for part in skewed_routing(1, 4, 2, target.device)))
    assert TritonExperts(spec, target)(probe_rows(target, 0, 128), routing).shape == (0, 128)


SHAPES = {
    "deepseek-v4.1": (32, 2304, 5120, 6),
    "qwen3-30b": (128, 768, 2048, 8),
    "granite": (32, 512, 1024, 8),
    "past-2^31": (160, 2048, 7168, 8),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "format"),
    [("granite", "bf16"), ("qwen3-30b", "bf16"), ("qwen3-30b", "mxfp4"), ("qwen3-30b", "fp8-channel")]
    + [("deepseek-v4.1", "mxfp4-ue8m0")]
    + [(model, format) for model in ("qwen3-30b", "past-2^31") for format in ("fp8", "nvfp4", "mxfp4-ue8m0")],
)
@pytest.mark.parametrize("kernel", EXPERTS.kernels, ids=lambda kernel: kernel.name)
def test_real_shapes(target, kernel, model, format):
    count, width, channels, top_k = SHAPES[model]
    if reason := kernel.refusal(experts_spec(format, 1, width, channels, top_k, target.device), target):
        pytest.skip(reason)
    if model == "past-2^31" and "fp4" in format:
        count *= 2  # two values share a byte
    spec = experts_spec(format, count, width, channels, top_k, target.device)
    assert mismatch(EXPERTS, kernel(spec, target), spec) is None
    for tokens in (1, 3, 29, 1500):
        fill_free_memory_with_nan()
        assert_matches(kernel, Experts, spec, target, run_on(tokens, spec, shared=tokens == 29))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "mxfp4-ue8m0"])
@pytest.mark.parametrize("kernel", EXPERTS.kernels, ids=lambda kernel: kernel.name)
def test_deterministic_rows_do_not_depend_on_the_batch(target, kernel, format):
    target = replace(target, deterministic=True)
    spec = experts_spec(format, *SHAPES["qwen3-30b"], target.device)
    if reason := kernel.refusal(spec, target):
        pytest.skip(reason)
    experts, x = kernel(spec, target), probe_rows(target, 3000, 2048)
    chosen, weights = skewed_routing(3000, 128, 8, target.device)
    whole = experts(x, Routing(chosen, weights))
    for tokens in (1, 7, 40, 500):
        assert torch.equal(experts(x[:tokens], Routing(chosen[:tokens], weights[:tokens])), whole[:tokens])
