"""Experts that move while the server runs."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import combinations
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from moeserve.config.parallel import RebalanceSettings
from moeserve.parallel.load import WINDOW_STEPS
from moeserve.parallel.moves import best_moves, moved
from moeserve.parallel.placement import Placement, imbalance
from moeserve.parallel.rebalance import MovableLayer, Rebalancer
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.experts.fused import HopperExperts, TritonExperts
from tests.kernels.test_experts import experts_spec
from tests.parallel.test_layouts import load, logprobs
from tests.parallel.test_serving import EXACT, logprobs_from, logprobs_of, metric
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import layout, run_ranks
from tests.support.server import running_server


@pytest.mark.parametrize(
    ("experts", "ranks", "redundant"), [(256, 8, 0), (256, 32, 32), (61, 7, 9), (4, 2, 99)]
)
def test_moves_even_the_load_and_lose_no_expert(experts, ranks, redundant):
    generator = random.Random(experts + ranks)
    loads = [int(1000 * generator.lognormvariate(0, 0.7)) for _ in range(experts)]
    if redundant:
        loads[0] = 2 * sum(loads) // ranks  # more than one rank can serve
    placement = start = Placement.even(experts, ranks).with_spares(redundant)
    assert sum(map(len, start.held)) == min(experts + redundant, experts * ranks)
    while moves := best_moves(placement, loads):
        placement = moved(placement, moves)
        assert [len(set(own)) for own in placement.held] == list(map(len, start.held))
        assert len(placement.places) == experts and all(placement.places)
    assert imbalance([placement.rank_loads(loads)]) < 1.03


@pytest.mark.parametrize("ranks", [3, 4])
def test_two_hot_experts_get_a_copy_on_every_rank(ranks):
    for hot in combinations(range(12), 2):
        loads = [1000 if expert in hot else expert for expert in range(12)]
        placement = Placement.even(12, ranks).with_spares(8)
        while moves := best_moves(placement, loads):
            placement = moved(placement, moves)
        assert imbalance([placement.rank_loads(loads)]) < 1.03, hot


def test_an_even_or_empty_load_moves_nothing():
    assert best_moves(Placement.even(8, 4), [5] * 8) == best_moves(Placement.even(8, 4), [0] * 8) == []


@pytest.mark.parametrize("tensor_size", [1, 8])
@pytest.mark.parametrize(("excess", "moves"), [(50, False), (100, True)])
def test_what_chance_explains_moves_nothing(tensor_size, excess, moves):
    """Eight ranks get about 1,000 tokens each, give or take 32. Each rank of a tensor group counts all."""
    group = Mock(size=8, all_gather=lambda own: own.expand(tensor_size, -1))
    rebalancer = Rebalancer(RebalanceSettings(window_size=1, step_interval=1), group, group, tensor_size)
    counts = torch.zeros(32, dtype=torch.int64)
    rebalancer.layers = [MovableLayer("layer", Placement.even(32, 8), None, None, counts, "")]
    rebalancer.start()
    with patch.object(rebalancer, "_move", return_value=()) as move:
        rebalancer.end_step()
        counts += 250
        counts[:4] += excess // 4
        for _ in range(30):
            rebalancer.end_step()
    assert move.called == moves


def rebalance_between_passes(meshes, rank, folder):
    loaded = load(folder, meshes, Selector(Target.detect(meshes.device).exact()))
    meshes.load.start()
    results, moves, passes_in_flight, start = [], 0, [], dist.all_to_all_single

    def all_to_all(*arguments, group, **options):
        work, began = start(*arguments, group=group, **options), len(results)
        if group is meshes.expert.transport:
            return work
        return SimpleNamespace(wait=lambda: (passes_in_flight.append(len(results) - began), work.wait()))

    with patch.object(dist, "all_to_all_single", all_to_all):
        for _ in range(4 * WINDOW_STEPS):
            results.append(logprobs(loaded, [7] * 59 + [rank], 60, meshes.device))
            meshes.load.end_step()
            moves += meshes.load.moves
    assert min(passes_in_flight) > 1
    return results, meshes.load.imbalance, moves


def test_experts_travel_beside_the_steps_and_all_ranks_switch_at_once(device, tmp_path):
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe", "fp8", num_experts=12, moe_intermediate_size=128)
    config = RebalanceSettings(window_size=2, step_interval=3, num_redundant_experts=4)
    settings = layout(2, 1, True, device, enable_eplb=True, eplb_config=config)
    passes, ratios, moves = zip(*run_ranks(settings, rebalance_between_passes, tmp_path), strict=True)
    for rank, results in enumerate(passes):
        assert abs(np.stack(results) - checkpoint.logprobs([7] * 59 + [rank]).numpy()).max() < 1e-3
    assert max(ratios) < 1.15 and 0 < sum(moves) < 30


@pytest.mark.parametrize("format", ["fp8", "fp8-channel", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("kernel", [HopperExperts, TritonExperts])
def test_a_gpu_kernel_stores_each_expert_apart(kernel, format):
    """An expert's weights are laid out alike whichever experts are beside it."""
    target, spec = Target(torch.device("cpu"), capability=90), experts_spec(format, 3, 128, 256, 2, "cpu")
    others = replace(spec, **{name: getattr(spec, name)[[2, 0]] for name in ("gate", "up", "down")})
    ours, theirs = kernel(spec, target), kernel(others, target)
    for here, there in zip(ours.weights_of(2), theirs.weights_of(0), strict=True):
        assert torch.equal(here.view(torch.uint8), there.view(torch.uint8))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_graphs_serve_the_same_logprobs_after_moves(format, tmp_path):
    write_checkpoint(tmp_path, "qwen3_moe", format, num_experts=12, moe_intermediate_size=128)
    flags = "-dp 2 -ep --enable-eplb --eplb-config.step_interval=12 --eplb-config.num_redundant_experts=4"
    small = "--max-num-seqs=2 --max-model-len=256 --max-num-batched-tokens=128 --num-gpu-blocks-override=256"
    with running_server(tmp_path, *flags.split(), *small.split(), "--startup-timeout=300") as server:
        assert re.search(r"with [1-9]\d* graphs", server.log)
        prompt = [7] * 70 + list(range(100, 130))
        first, *later = (np.array(logprobs_from(server, prompt)[:99]) for _ in range(20))
        assert metric(server, "moeserve_expert_moves_total") > 0
    errors = abs(np.stack(later) - first).mean(axis=1)
    print("Mean differences:", errors)
    assert errors.max() < 0.05  # a sum over two ranks is rounded once more than one rank's


@pytest.mark.parametrize(
    ("format", "flags"),
    [
        pytest.param("fp8", "-dp 3", marks=pytest.mark.slow),
        pytest.param("nvfp4", "-tp 2", marks=pytest.mark.slow),
        pytest.param("bf16", "-dp 2 -tp 2", marks=pytest.mark.slow),
    ],
)
def test_a_skewed_load_evens_out_and_no_reply_changes(format, flags, device, tmp_path):
    """Prompts that repeat one token go to few experts."""
    checkpoint = write_checkpoint(tmp_path, "qwen3_moe", format, num_experts=12, moe_intermediate_size=128)
    prompts = [[7] * length + [length] for length in range(40, 46)]
    expected = [logprobs_of(checkpoint.oracle, prompt) for prompt in prompts]
    config = '--eplb-config={"step_interval": 32, "num_redundant_experts": 8, "use_async": true}'
    flags = (
        *flags.split(),
        "-ep",
        "--enable-eplb",
        config,
        "--num-gpu-blocks-override=512",
        f"--device={device}",
    )
    with running_server(tmp_path, *flags, *EXACT) as server, ThreadPoolExecutor() as pool:

        def imbalance_over(windows):
            read = partial(metric, server)
            total, count = read("moeserve_expert_imbalance_sum"), read("moeserve_expert_imbalance_count")
            while (steps := read("moeserve_expert_imbalance_count") - count) < windows:
                assert list(pool.map(partial(logprobs_from, server), prompts)) == expected
            return (read("moeserve_expert_imbalance_sum") - total) / steps

        skewed, _, balanced = imbalance_over(1), imbalance_over(200), imbalance_over(60)
        print(f"The imbalance went from {skewed:.2f} to {balanced:.2f}.")
        assert balanced < 1.15 < skewed
        assert metric(server, "moeserve_expert_moves_total") > 0
