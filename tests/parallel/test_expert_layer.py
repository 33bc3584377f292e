"""One quantised MoE layer across ranks: what its experts receive, its load, and NCCL inside a graph."""

import json
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moeserve.checkpoint.catalog import Catalog
from moeserve.checkpoint.config import read_config
from moeserve.checkpoint.stored import StoredWeights
from moeserve.cli import place_experts
from moeserve.layers.builder import Builder
from moeserve.layers.linear import GatedMlp
from moeserve.layers.moe import MixtureOfExperts, router
from moeserve.parallel import dispatch
from moeserve.parallel.load import WINDOW_STEPS
from moeserve.parallel.mesh import Meshes
from moeserve.parallel.records import read_loads, read_steps
from moeserve_kernels.core.operation import relative_error
from moeserve_kernels.core.selection import ERROR_RATIO, Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import in_format
from moeserve_kernels.ops.moe.routing import RoutingRule
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import layout, run_ranks

CHANNELS, EXPERTS, WIDTH, TOP_K = 256, 16, 128, 4
LAYER = "model.layers.0.mlp.experts"
TOKENS = (61, 1, 0, 8)  # of each data-parallel rank, repeating


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": CHANNELS, "n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH}
    layers = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_shared_experts": 2}
    return write_checkpoint(tmp_path_factory.mktemp("layer"), "deepseek_v3", "fp8", **sizes, **layers).folder


def build_layer(folder, meshes, target=None):
    target = target or Target.detect(meshes.device)
    selector = Selector(target)
    with closing(StoredWeights(Catalog(folder), read_config(folder).quantization, target)) as source:
        build = Builder(source, selector, meshes, 16, 64) / "model.layers.0.mlp"
        route = router(build / "gate", EXPERTS, CHANNELS, RoutingRule(TOP_K))
        shared = GatedMlp(build / "shared_experts", CHANNELS, 2 * WIDTH).partial
        layer = MixtureOfExperts(build / "experts", route, WIDTH, shared)
    assert not any(choice.failed for choice in selector.choices.values())
    assert selector.capturable or not target.is_gpu
    return layer


def inputs(replica, device):
    """Tokens that are alike, so that some experts are hot."""
    bias = torch.randn(CHANNELS, generator=torch.Generator().manual_seed(99))
    x = torch.randn(TOKENS[replica % 4], CHANNELS, generator=torch.Generator().manual_seed(replica))
    return (x + 2 * bias).bfloat16().to(device)


def step_of(x, fixed_shapes=False):
    live = torch.ones(len(x), dtype=torch.int32, device=x.device)
    return SimpleNamespace(token_slots=live, max_rank_tokens=max(TOKENS), fixed_shapes=fixed_shapes)


def spy_on(experts, held, received, used):
    """Notes the bytes and scales of each row that an expert gets, and for each row whether any does."""

    def spy(rows, routing, *shared):
        used.extend((routing.experts >= 0).any(dim=1).tolist())
        for row, pick in (routing.experts >= 0).nonzero().tolist():
            values, scales = rows.values[row].view(torch.uint8).tolist(), rows.scales[row].tolist()
            received[held[routing.experts[row, pick]], bytes(values), *scales] += 1
        return experts(rows, routing, *shared)

    return spy


def run_both_modes(meshes, rank, folder):
    dispatch.EXPERT_ROWS_AT_ONCE = 16
    layer, x = build_layer(folder, meshes), inputs(rank // meshes.tensor.size, meshes.device)
    held, results = meshes.placement(LAYER, EXPERTS).held[rank], []
    for fixed_shapes in (False, True):
        received, used = Counter(), []
        layer.dispatch = replace(layer.dispatch, experts=spy_on(layer.experts, held, received, used))
        results.append(
            (received, meshes.tensor.all_reduce(layer(x, step_of(x, fixed_shapes))).float().cpu().numpy())
        )
        assert (
            len(used) == meshes.expert.size * -(-max(TOKENS) // meshes.tensor.size)
            if fixed_shapes
            else all(used)
        )
    return results


def one_rank(folder, replicas, target):
    """What the experts receive, and the output for all replicas' tokens."""
    layer, received = build_layer(folder, Meshes(), target), Counter()
    if target.quantize_activations:
        layer.experts = spy_on(layer.experts, range(EXPERTS), received, [])
    x = torch.cat([inputs(replica, target.device) for replica in range(replicas)]).to(target.dtype)
    return received, layer(in_format(x, layer.input_format), step_of(x)).float()


def assert_as_close_as_one_rank(outputs, folder):
    reference = Target.detect("cpu")
    (_, rounded), (_, truth) = (one_rank(folder, len(outputs), t) for t in (reference, reference.exact()))
    error = relative_error(torch.from_numpy(np.concatenate(outputs)), truth)
    assert error <= ERROR_RATIO * relative_error(rounded, truth)


@pytest.mark.parametrize(("dp", "tp", "nnodes"), [(4, 1, 1), (2, 2, 1), (3, 2, 2)])
def test_experts_receive_the_bytes_and_scales_that_they_get_on_one_rank(dp, tp, nnodes, folder, device):
    expected, _ = one_rank(folder, dp, Target.detect("cpu"))
    assert expected.total() == sum(TOKENS[:dp]) * TOP_K
    settings = layout(dp, tp, True, device, nnodes=nnodes, disable_custom_all_reduce=True)
    for mode in zip(*run_ranks(settings, run_both_modes, folder), strict=True):
        received, outputs = zip(*mode, strict=True)
        assert sum(received, Counter()) == expected
        assert_as_close_as_one_rank(outputs[::tp], folder)


def run_a_window(meshes, rank, folder):
    layer, x = build_layer(folder, meshes), inputs(rank // meshes.tensor.size, meshes.device)
    for _ in range(2):  # the warm-up
        layer(x, step_of(x))
        meshes.load.end_step()
    meshes.load.start()
    for step in range(WINDOW_STEPS):
        output = meshes.tensor.all_reduce(layer(x, step_of(x, fixed_shapes=step % 2 == 1)))
        meshes.load.end_step()
    meshes.close()
    return meshes.load.imbalance, output.float().numpy()


@pytest.mark.parametrize(("dp", "tp"), [(4, 1), (1, 2)])
def test_a_recorded_load_becomes_a_placement_that_evens_it_out(dp, tp, folder, tmp_path):
    recording = {"record_expert_load": str(tmp_path), "record_expert_steps": 3}
    imbalances, _ = zip(*run_ranks(layout(dp, tp, True, **recording), run_a_window, folder), strict=True)
    picks = Counter(expert for expert, *_ in one_rank(folder, dp, Target.detect("cpu"))[0].elements())
    each_step = np.array([picks[expert] for expert in range(EXPERTS)])
    by_rank = each_step.reshape(dp * tp, -1).sum(axis=1)
    assert imbalances == pytest.approx([by_rank.max() / by_rank.mean()] * (dp * tp))
    assert read_loads([tmp_path]) == {LAYER: (each_step * WINDOW_STEPS).tolist()}
    recorded = [json.loads(file.read_text())["layers"][LAYER]["ranks"] for file in tmp_path.glob("*.json")]
    assert np.sum(recorded, axis=0).tolist() == (by_rank * WINDOW_STEPS).tolist()
    assert sum(steps[LAYER] for steps in read_steps([tmp_path]).values()).tolist() == [each_step.tolist()] * 3

    placement = str(tmp_path / "placement.json")
    place_experts.main([str(tmp_path), f"--ranks={dp * tp}", "--redundant=5", "-o", placement])
    placed = layout(dp, tp, True, expert_placement=placement, **recording)
    evened, outputs = zip(*run_ranks(placed, run_a_window, folder), strict=True)
    assert evened[0] - 1 < (imbalances[0] - 1) / 2
    assert read_loads([tmp_path]) == {LAYER: (2 * each_step * WINDOW_STEPS).tolist()}  # both runs'
    assert_as_close_as_one_rank(outputs[::tp], folder)


def test_a_lone_rank_counts_only_if_asked(folder, tmp_path):
    assert build_layer(folder, Meshes()).locate is None
    ((imbalance, _),) = run_ranks(layout(record_expert_load=str(tmp_path)), run_a_window, folder)
    assert imbalance is None
    assert sum(read_loads([tmp_path])[LAYER]) == TOKENS[0] * TOP_K * WINDOW_STEPS


def replay_over_nccl(meshes, rank, folder):
    """The outputs of a graph that was captured on other tokens, and of exact-count dispatch."""
    assert meshes.capturable and torch.distributed.get_backend(meshes.expert.transport) == "nccl"
    group, layer = meshes.expert, build_layer(folder, meshes)
    own = inputs(rank // meshes.tensor.size, meshes.device)
    x = torch.randn(max(TOKENS), CHANNELS, device=meshes.device).bfloat16()
    step, mark = step_of(x, fixed_shapes=True), torch.zeros(3, device=meshes.device)

    def work():
        return layer(x, step), group.all_reduce(mark + 0), group.all_gather(mark)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed, total, marks = work()
    x.fill_(torch.nan)[: len(own)] = own
    step.token_slots[len(own) :] = 0
    mark.fill_(rank + 1)
    graph.replay()
    assert marks[:, 0].tolist() == list(range(1, group.size + 1)) and torch.equal(total, marks.sum(dim=0))
    assert torch.equal(replayed[: len(own)], layer(x, step)[: len(own)])
    layer.dispatch = replace(layer.dispatch, meshes=replace(meshes, dispatch="high-throughput"))
    assert meshes.minimum(rank) == [0]
    return [output[: len(own)].float().cpu().numpy() for output in (replayed, layer(own, step_of(own)))]


@pytest.mark.gpu
@pytest.mark.parametrize("tp", [1, 2])
def test_nccl_on_every_gpu_in_both_modes_and_in_a_graph(tp, folder):
    """With one GPU this is a group of one."""
    dp = torch.cuda.device_count() // tp
    if not dp:
        pytest.skip("needs two GPUs")
    settings = layout(dp, tp, True, "cuda", expert_dispatch="low-latency")
    for outputs in zip(*run_ranks(settings, replay_over_nccl, folder), strict=True):
        assert_as_close_as_one_rank(outputs[::tp], folder)
