"""Joining: who listens where, and what is said when it fails."""

import os
import socket

import psutil
import pytest
import torch

from moeserve.cli.flags import parse_settings
from moeserve.errors import StartupError
from moeserve.parallel.network import why_nccl_uses_tcp
from moeserve.parallel.startup import build_meshes, usable_cores
from tests.support.ranks import layout, run_ranks


def look_around(meshes, rank):
    own = psutil.Process().net_connections("inet")
    return {
        "addresses": {end.ip for link in own for end in (link.laddr, link.raddr) if end},
        "minimum": meshes.minimum(rank, -rank),
        "tensor sum": meshes.tensor.all_reduce(torch.tensor([10.0**rank])).item(),
        "experts": (meshes.expert.rank, meshes.expert.size),
        "graph registration": os.environ.get("NCCL_GRAPH_REGISTER"),
        "capturable": meshes.capturable,
    }


def test_ranks_on_one_node_keep_to_loopback_and_find_their_groups():
    seen = run_ranks(layout(dp=2, tp=2, ep=True), look_around)
    assert set().union(*(rank["addresses"] for rank in seen)) <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert [rank["minimum"] for rank in seen] == [[0, -3]] * 4
    assert [rank["tensor sum"] for rank in seen] == [11, 11, 1100, 1100]
    assert [rank["experts"] for rank in seen] == [(0, 4), (1, 4), (2, 4), (3, 4)]
    assert not any(rank["capturable"] for rank in seen)
    assert [rank["graph registration"] for rank in seen] == ["0"] * 4


def test_replicas_without_expert_parallelism_stand_apart():
    seen = run_ranks(layout(dp=2, tp=2), look_around)
    assert [rank["minimum"] for rank in seen] == [[0, -1], [0, -1], [2, -3], [2, -3]]
    (alone,) = run_ranks(layout(dp=2), look_around, ranks=[1])
    assert alone["addresses"] == set() and alone["capturable"]


@pytest.mark.parametrize(
    ("present", "complaint"), [(0, r"for rank 1 \(node 1\) to join"), (1, "Rank 0 did not answer")]
)
def test_a_rank_that_never_joins_is_named(present, complaint):
    with pytest.raises(StartupError, match=complaint):
        run_ranks(layout(tp=2, nnodes=2, join_timeout=0.5), look_around, ranks=[present])


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match=f"--master-port {port}"):
            run_ranks(layout(tp=2, master_port=port), look_around, ranks=[0])


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"ep": True, "expert_placement": "absent.json"}, "Cannot read absent.json"),
        ({"tp": 2, "nnodes": 2, "master_addr": "127.0.1.1"}, "is a loopback address here"),
        ({"record_expert_load": f"{__file__}/folder"}, "Cannot record"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, complaint):
    with pytest.raises(StartupError, match=complaint):
        build_meshes(layout(**flags), 0)


@pytest.mark.parametrize("flag", ["--expert-placement=placement.json", "--record-expert-steps=5"])
def test_a_flag_without_its_partner_is_refused_before_any_download(flag):
    with pytest.raises(StartupError, match=f"{flag.partition('=')[0]} needs --"):
        parse_settings([flag])


@pytest.mark.parametrize(("quota", "cores"), [("250000 100000", 2), ("max 100000", 8), ("900 100", 8)])
def test_threads_keep_to_a_containers_quota(quota, cores, tmp_path):
    assert usable_cores(8, tmp_path / "cpu.max") == 8
    (tmp_path / "cpu.max").write_text(f"{quota}\n")
    assert usable_cores(8, tmp_path / "cpu.max") == cores


def test_falling_back_to_tcp_is_foreseen(tmp_path):
    assert "no RDMA device" in why_nccl_uses_tcp({}, tmp_path)
    assert why_nccl_uses_tcp({"NCCL_NET_PLUGIN": "ofi"}, tmp_path) is None
    for name, text in [
        ("dev/infiniband/uverbs0", ""),
        ("sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN"),
    ]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert why_nccl_uses_tcp({}, tmp_path) == "no RDMA port is active"
    (tmp_path / name).write_text("4: ACTIVE")
    assert why_nccl_uses_tcp({}, tmp_path) in (None, "libibverbs is not installed")
    assert "NCCL_IB_DISABLE" in why_nccl_uses_tcp({"NCCL_IB_DISABLE": "1"}, tmp_path)
    assert "NCCL_NET" in why_nccl_uses_tcp({"NCCL_NET": "Socket"}, tmp_path)
