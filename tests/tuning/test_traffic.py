from dataclasses import replace

import numpy as np
import pytest
import torch

from moeserve.cli import tune
from moeserve.errors import StartupError
from moeserve_kernels.tuning.traffic import Traffic
from tests.kernels.test_experts import experts_spec
from tests.tuning.samples import SPEC, TARGET, record


def test_recorded_steps_are_replayed_with_their_counts(folder):
    record(folder / "expert-steps-0.safetensors", [[3, 0, 2, 1], [1, 1, 0, 0]])
    [routing] = tune.read_traffic([folder], [SPEC], False).routings(SPEC, 4, 1, TARGET.device)
    assert routing.experts.flatten().bincount().tolist() == [3, 0, 2, 1]
    assert all(len(set(row)) == 2 for row in routing.experts.tolist())


def test_a_shared_expert_among_the_routed_ones_gets_every_token(folder):
    record(folder / "expert-steps-0.safetensors", [[3, 0, 2, 1]])
    spec = replace(experts_spec("fp8", 5, 128, 128, 3, "cpu"), shared_last=True)
    [routing] = tune.read_traffic([folder], [spec], False).routings(spec, 4, 1, TARGET.device)
    assert routing.experts[:, :-1].flatten().bincount().tolist() == [3, 0, 2, 1]
    assert routing.experts[:, -1].tolist() == [4] * 3


def test_ranks_that_share_experts_add_up(folder):
    for rank, counts in enumerate(([[1, 1, 0, 0]], [[0, 1, 0, 1], [1, 1, 0, 0]])):
        record(folder / f"expert-steps-{rank}.safetensors", counts)
    assert tune.read_traffic([folder], [SPEC], True).layers[0].tolist() == [[1, 2, 0, 1]]


@pytest.mark.parametrize("order", ["a0 a1 b0 b1", "a0 b0 a1 b1", "a0 a1 a0 b0 b1 a1"])
def test_nodes_add_up_and_runs_do_not(folder, order):
    recorded = {
        "a0": [[1, 0, 0, 1]],
        "a1": [[0, 2, 2, 0]],
        "b0": [[3, 3, 0, 0]] * 2,
        "b1": [[0, 1, 0, 1]] * 2,
    }
    for node, counts in recorded.items():
        record(folder / f"{node}/expert-steps-{node[1]}.safetensors", counts)
    traffic = tune.read_traffic([folder / node for node in order.split()], [SPEC], True)
    assert [layer.tolist() for layer in traffic.layers] == [[[1, 2, 2, 1]], [[3, 4, 0, 1]] * 2]


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        ("a/expert-steps-0 b/expert-steps-0 b/expert-steps-1", "2 of rank 0, 1 of rank 1"),
        ("monday tuesday", "which rank recorded .*monday"),
        ("expert-steps-0 expert-steps-0-old", "which rank recorded .*0-old"),
    ],
)
def test_recordings_that_cannot_be_told_apart_are_not_added_up(folder, names, complaint):
    paths = [folder / f"{name}.safetensors" for name in names.split()]
    for path in paths:
        record(path, [[1, 1, 0, 0]])
    with pytest.raises(StartupError, match=complaint):
        tune.read_traffic(paths, [SPEC], True)
    assert len(tune.read_traffic(paths, [SPEC], False).layers) == len(paths)
    assert len(tune.read_traffic(paths[-1:], [SPEC], True).layers) == 1


@pytest.mark.parametrize("shared_experts", [False, True])
def test_one_trace_of_another_model_is_named(folder, shared_experts):
    record(folder / "ours/expert-steps-0.safetensors", [[1, 1, 0, 0]])
    record(folder / "stray/expert-steps-0.safetensors", [[1, 1]])
    with pytest.raises(StartupError, match=r"stray/expert-steps-0\.safetensors is of another model"):
        tune.read_traffic([folder / "ours", folder / "stray"], [SPEC], shared_experts)


def test_a_link_to_itself_is_named(folder):
    (folder / "loop").symlink_to("loop")
    with pytest.raises(StartupError, match=r"Cannot read .*loop"):
        tune.read_traffic([folder / "loop"], [SPEC], False)


def test_an_uneven_split_replays_the_last_experts_too():
    spec = replace(experts_spec("bf16", 3, 16, 16, 1, "cpu"), live_share=3 / 8)
    only_the_last = Traffic([np.array([[0] * 7 + [4]] * 16)])
    picks = torch.stack([routing.experts for routing in only_the_last.routings(spec, 4, 16, TARGET.device)])
    assert picks.unique().tolist() == [-1, 2]


def test_synthetic_routing_is_skewed_and_only_partly_local():
    spec = replace(experts_spec("bf16", 32, 16, 16, 4, "cpu"), live_share=0.25)
    picks = torch.stack([routing.experts for routing in Traffic().routings(spec, 1024, 16, TARGET.device)])
    assert 0.2 < (picks >= 0).float().mean() < 0.3
    loads = picks[0][picks[0] >= 0].bincount().float()
    assert loads.max() > 2 * loads.median()
