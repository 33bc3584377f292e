"""What the engine does around peer memory: all ranks take one graph, and a fault ends the step."""

import random
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

from moeserve.config import SupervisorSettings
from moeserve.engine.interface import StepShape, Work
from moeserve.engine.runner.graphs import decode_keys, mixed_keys
from moeserve.ipc.protocol import SamplingParams
from moeserve.parallel import link_speeds
from moeserve.parallel.dispatch import Dispatcher
from moeserve.parallel.links import Links
from moeserve.parallel.mesh import Group, Meshes
from moeserve.parallel.overlap import complete
from moeserve.parallel.peer_memory import LinkError, agreeing
from moeserve.scheduler.plan import Chunk, StepPlan
from moeserve_kernels.core.operation import GraphLimit
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import TokenLayout
from moeserve_kernels.ops.peer.window import LATE
from tests.engine.runner.test_graphs import VOCAB, Summing
from tests.support.offline import Offline
from tests.support.peers import windows
from tests.support.ranks import layout, run_ranks
from tests.support.runners import toy_runner


def random_plan(generator):
    chunks = [
        Chunk(30 + i, generator.choice([0, 0, 90]), generator.randint(1, 60), True)
        for i in range(generator.choice([0, 0, 1, 3, 16]))
    ]
    return StepPlan(decode_slots=list(range(1, generator.choice([1, 2, 30]))), chunks=chunks)


def test_ranks_with_unlike_work_take_the_same_graph_or_none(tmp_path):
    runner, generator = toy_runner(tmp_path, Summing, VOCAB, "--max-num-seqs 48"), random.Random(0)
    batches, kinds = runner._batches, set()
    batches._limits = [GraphLimit(chunk_tokens=64, cached_tokens=400)]
    batches.pad_to(decode_keys(runner.capacity) + mixed_keys(runner.capacity, 0))
    for _ in range(200):
        plans = [random_plan(generator) for _ in range(3)]
        most, decode_only = max(plan.num_tokens for plan in plans), not any(plan.chunks for plan in plans)
        shape = StepShape(most, decode_only, 0, tuple(map(Work.of, plans)))
        layouts = [batches.lay_out(own, shape) for own in plans]
        ((key, capacity),) = {(each.key, each.max_rank_tokens) for each in layouts}
        assert capacity >= most
        kinds.add(key and key.chunk_tokens > 0)
    assert kinds == {None, False, True}


def test_a_fault_ends_the_step_before_it_gives_a_token(tmp_path):
    runner, links = toy_runner(tmp_path, Summing, VOCAB), Links(SupervisorSettings())
    runner._parts = replace(runner._parts, links=links)
    links._windows = window, _ = windows(2, 8, runner.device)
    links.start()
    assert Offline(runner).generate([[1, 2]], SamplingParams(1))[0].token_ids
    window.fault.fill_(LATE << 48 | 1 << 32 | window.site("layer 3"))
    with pytest.raises(LinkError, match="rank 0 waited 60 s for rank 1 in layer 3"):
        Offline(runner).generate([[1, 2]], SamplingParams(1))


@pytest.mark.parametrize(
    ("start", "bandwidth", "served"),
    [(5e-6, 400e9, [1, 128, 512, 8192]), (5e-6, 100e9, [1, 128]), (30e-6, 20e9, [])],
    ids=["always faster", "quicker to start", "always slower"],
)
def test_peer_memory_takes_the_sums_at_which_it_is_no_slower(start, bandwidth, served, monkeypatch):
    def modelled(exchange, group):
        size = exchange.args[0].nbytes
        return 20e-6 + size / 300e9 if exchange.func == group.all_reduce else start + size / bandwidth

    monkeypatch.setattr(link_speeds, "seconds", modelled)
    target = Target(torch.device("meta"))
    peers = PeerAllReduce(windows(2, 8, "cpu")[0], target, 4)
    peers.most_bytes = link_speeds.most_bytes_to_sum(peers, Group(), target)
    sums = [torch.empty(n, 7168, dtype=torch.bfloat16, device="meta") for n in (1, 128, 512, 8192)]
    assert [len(x) for x in sums if peers.serves(x)] == served


def test_the_shared_expert_runs_while_the_first_round_is_in_flight():
    calls, stage = MagicMock(), MagicMock()
    peers, x = calls.peers, torch.arange(5.0)[:, None]
    peers.layout, peers.receive.return_value = TokenLayout(2, 4, 1, 1, None), (x, Routing(x, x))
    dispatcher = Dispatcher(Meshes(), [stage], calls.experts, peers, "")
    calls.shared.return_value = x
    complete(dispatcher(x, Routing(x, x), calls.shared, 9, False))
    rest = ["peers.receive", "experts.unweighted", "peers.reply", "peers.combine"]
    named = [name for name, *_ in calls.mock_calls if "__" not in name]
    assert named == ["peers.send", "shared", *rest, *["peers.send", *rest] * 2]
    sent = [(call.args[0].flatten().tolist(), call.args[3]) for call in peers.send.call_args_list]
    assert sent == [([0, 1, 2], 3), ([3, 4], 3), ([], 3)]


def fault_on_node_one(meshes, node):
    """Each rank stands for a node. Node 2 fell back to NCCL."""
    links = Links(SupervisorSettings())
    links.share_faults(meshes.tensor, meshes.device)
    window, _ = windows(2, 8, meshes.device)
    links._windows = [window] * (node < 2)
    links.start()
    links.faults().check()
    window.fault.fill_((LATE << 48 | 1 << 32 | window.site("layer 3")) * (node == 1))
    with pytest.raises(LinkError) as raised:
        links.faults().check()
    return str(raised.value).split(". ")[0].removeprefix("In an exchange through peer memory")


def test_a_fault_ends_the_step_on_the_other_nodes_too():
    assert run_ranks(layout(tp=3), fault_on_node_one) == [
        " on node 1, rank 0 waited 60 s for rank 1 in layer 3",
        ", rank 0 waited 60 s for rank 1 in layer 3",
        " on node 1, a packet was late or wrong",
    ]


def fail_on_rank_one(meshes, rank):
    with pytest.raises(LinkError) as raised, agreeing(meshes.tensor, torch.device("cpu")):
        if rank == 1:
            raise LinkError("no access")
    return str(raised.value)


def test_one_ranks_failure_makes_all_fall_back():
    assert run_ranks(layout(tp=2), fail_on_rank_one) == ["it failed on rank 1", "no access"]
