"""Processes that exchange through peer memory: a layer, the choice of a transport, and whole servers."""

from dataclasses import replace
from functools import partial

import httpx
import pytest
import torch

from moeserve.config import SupervisorSettings
from moeserve.parallel import link_speeds, links
from moeserve.parallel.links import Links
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.peer.window import Window
from moeserve_kernels.runtime.cuda import launch
from tests.parallel import test_expert_layer
from tests.parallel.test_expert_layer import (
    CHANNELS,
    TOKENS,
    TOP_K,
    assert_as_close_as_one_rank,
    build_layer,
    inputs,
    step_of,
)
from tests.parallel.test_serving import request
from tests.support.checkpoints import write_checkpoint
from tests.support.cuda_emulator import EmulatedKernel
from tests.support.offline import Offline
from tests.support.qwen import write_hybrid
from tests.support.ranks import layout, run_ranks
from tests.support.runners import (
    assert_errors_near_the_references,
    greedy,
    random_prompt,
    runner_for,
    values,
)
from tests.support.server import running_server
from tests.support.watched_rank import steps_in

folder = test_expert_layer.folder

ROWS = 24  # so that the longest batch takes several rounds

on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)


def emulated_peers(meshes, rank, format, scratch):
    """Windows are files that every rank of a node maps."""
    launch.LoadedKernel = EmulatedKernel
    node = (meshes.across_and_within_nodes or [meshes.expert])[-1]
    window = TokenLayout(node.size, ROWS, TOP_K, CHANNELS, format)
    first, size = rank - node.rank, window.window_bytes
    memory = [
        torch.from_file(f"{scratch}/{first + i}", True, size, dtype=torch.uint8) for i in range(node.size)
    ]
    addresses = [block.data_ptr() for block in memory]
    peers = PeerAllToAll(Window(node.rank, memory[node.rank], addresses, 200), Target.detect("cpu"), window)
    peers.mapped = memory
    return peers


def run_layer(meshes, rank, folder, scratch):
    links.DISPATCH_SLOTS = 2 * ROWS
    layer, x = build_layer(folder, meshes), inputs(rank // meshes.tensor.size, meshes.device)
    if meshes.device.type == "cpu":
        layer.dispatch = replace(
            layer.dispatch, peers=emulated_peers(meshes, rank, layer.input_format, scratch)
        )
    assert layer.dispatch.peers.layout.rows == ROWS
    last = layer.dispatch.hops[-1]
    layer.dispatch.hops[-1] = replace(last, group=None)  # it must not serve
    outputs = [meshes.tensor.all_reduce(layer(x, step_of(x, fixed))).float().cpu() for fixed in (False, True)]
    assert torch.equal(*outputs) or meshes.device.type == "cuda"  # there the experts' tiles follow the rows
    assert not int(layer.dispatch.peers.window.fault)
    meshes.minimum(0)
    return [output.numpy() for output in outputs]


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "tp", "nnodes"), [(2, 1, 1), (4, 1, 2), (2, 2, 2)])
def test_a_layer_takes_several_rounds_within_a_node(dp, tp, nnodes, folder, device, tmp_path):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    ranks = run_ranks(layout(dp, tp, True, device, nnodes=nnodes), run_layer, folder, tmp_path)
    for outputs in zip(*ranks, strict=True):
        assert_as_close_as_one_rank(outputs[::tp], folder)


def replay_both_hops(meshes, rank, folder):
    group = meshes.expert
    assert torch.distributed.get_backend(group.transport) == "nccl"
    racing, target = Links(SupervisorSettings(), group, ROWS), Target.detect(meshes.device)
    links.dispatch_is_faster = lambda *arguments: link_speeds.dispatch_is_faster(*arguments) and False
    racing.all_reduce(group, target)
    assert racing.all_to_all(target, TOP_K, CHANNELS, None) is None
    assert set(racing.fallbacks.values()) == {"it is slower on these links"}
    linked = Links(SupervisorSettings(), group, ROWS, races=False)
    layer = build_layer(folder, replace(meshes, across_and_within_nodes=(group, group), links=linked))
    assert linked.carry_tokens
    x = torch.zeros(max(TOKENS), CHANNELS, device=meshes.device).bfloat16()
    layer(x, step := step_of(x, fixed_shapes=True))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        output = layer(x, step)
    x.copy_(inputs(0, meshes.device))
    graph.replay()
    faults, output = linked.faults(), output.float().cpu().numpy()
    faults.check()
    return output


@pytest.mark.gpu
@on_hopper
def test_one_graph_holds_nccl_and_peer_memory(folder):
    """Both hops are a group of one, which is all that NCCL allows on one GPU."""
    settings = layout(1, 1, True, "cuda", expert_dispatch="low-latency")
    assert_as_close_as_one_rank(run_ranks(settings, replay_both_hops, folder), folder)


def open_with_a_wrong_sum(meshes, rank):
    group, target, honest = meshes.tensor, Target.detect(meshes.device), PeerAllReduce.all_reduce
    if rank == 1:
        PeerAllReduce.all_reduce = lambda *arguments: honest(*arguments).add_(1)
    linked = Links(SupervisorSettings())
    assert linked.all_reduce(group, target) is None and not linked.held_bytes
    assert group.all_reduce(torch.ones(8, device=meshes.device).bfloat16()).tolist() == [2] * 8
    PeerAllReduce.all_reduce = honest
    assert Links(SupervisorSettings(), races=False).all_reduce(group, target)
    return linked.fallbacks["All-reduce"]


@pytest.mark.gpu
@on_hopper
def test_one_ranks_wrong_sum_at_start_up_makes_all_take_nccl():
    settings = layout(1, 2, False, "cuda", disable_custom_all_reduce=True)
    assert run_ranks(settings, open_with_a_wrong_sum) == [
        "it failed on rank 1",
        "its results differ from NCCL's",
    ]


MODELS = {
    "qwen3_5": partial(write_hybrid, family="qwen3_5_moe_text", linear_key_head_dim=32),
    "deepseek_v3": partial(write_checkpoint, family="deepseek_v3"),
}


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("flags", ["-dp 2 -ep", "-tp 2"], ids=["DP2+EP2", "TP2"])
def test_two_processes_give_one_ranks_logprobs_from_graphs(model, flags, tmp_path):
    """With one GPU they share it. Each token takes two experts of eight."""
    checkpoint = MODELS[model](tmp_path, moe_intermediate_size=256)
    small = "--max-num-seqs=8 --max-model-len=256 --max-num-batched-tokens=128 --num-gpu-blocks-override=256"
    prompts = [random_prompt(length, seed) for seed, length in enumerate((150, 1, 2, 40, 93, 17, 5, 200) * 3)]
    with running_server(
        tmp_path, *flags.split(), *small.split(), module="tests.support.watched_rank"
    ) as server:
        body = request(prompts, logprobs=0, return_token_ids=True, max_tokens=12)
        choices = httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status().json()
        log = server.log
    assert "goes through peer memory" in log and "takes NCCL" not in log
    steps = steps_in(log)
    assert {step["rank"] for step in steps if step["mixed"]} == {0, 1}
    assert [step for step in steps if step["replays"] != 1 or step["reads"]] == []

    lone, ours, theirs, truth = Offline(runner_for(tmp_path, "--enforce-eager", "cuda")), [], [], []
    for prompt, choice in zip(prompts, choices["choices"], strict=True):
        tokens, count = prompt + choice["token_ids"], len(choice["token_ids"])
        ours.append(torch.tensor(choice["logprobs"]["token_logprobs"]))
        theirs.append(
            values(lone.generate([tokens], greedy(1, prompt_logprobs=0))[0].prompt_logprobs)[-count:]
        )
        truth.append(checkpoint.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]][-count:])
    assert_errors_near_the_references(*map(torch.cat, (ours, theirs, truth)))
