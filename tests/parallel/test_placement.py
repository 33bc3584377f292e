"""Placements, their files, and the command that makes them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeserve.cli import place_experts
from moeserve.errors import StartupError
from moeserve.parallel.mesh import Group, Meshes
from moeserve.parallel.placement import Placement, imbalance
from moeserve.parallel.records import read_placements, read_steps, write_steps


def test_uneven_counts_differ_by_one_and_stay_in_order():
    assert [list(held) for held in Placement.even(7, 3).held] == [[0, 1], [2, 3], [4, 5, 6]]
    with pytest.raises(StartupError, match="2 experts cannot be spread over 3 ranks"):
        Placement.even(2, 3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 10**6), min_size=6, max_size=24), st.integers(1, 6), st.integers(0, 130))
def test_every_expert_is_placed_within_the_memory_allowed(loads, ranks, redundant):
    placement = Placement.balanced(loads, ranks, redundant)
    assert set().union(*placement.held) == set(range(len(loads)))
    assert all(0 < len(held) == len(set(held)) for held in placement.held)
    assert placement.places_per_rank <= -(-(len(loads) + redundant) // ranks)
    for expert, turns in enumerate(placement.turns(first=1)):
        homes = [divmod(place, placement.places_per_rank) for place in turns]
        assert {placement.held[rank][index] for rank, index in homes} == {expert}
        assert {rank for rank, _ in homes} == {r for r, held in enumerate(placement.held) if expert in held}


def test_only_copies_can_spread_one_hot_expert():
    loads = [1000] + [10] * 15
    assert imbalance([Placement.balanced(loads, 4, 0).rank_loads(loads)]) > 3.5
    assert imbalance([Placement.balanced(loads, 4, 4).rank_loads(loads)]) < 1.03


def test_imbalance_adds_up_each_layers_busiest_rank():
    assert imbalance([[30, 10], [10, 30]]) == 1.5
    assert imbalance([[0, 0]]) is None


def record(folder, rank, experts, encoding="utf-8"):
    content = {"version": 1, "layers": {"moe": {"experts": experts, "ranks": [sum(experts)]}}}
    (folder / f"expert-load-{rank}.json").write_text(json.dumps(content), encoding)


def test_the_command_sums_the_ranks_and_writes_what_the_server_reads(tmp_path, capsys):
    record(tmp_path, 0, [60, 0, 5, 5])
    record(tmp_path, 1, [20, 10, 0, 0], "utf-8-sig")
    output = tmp_path / "placement.json"
    place_experts.main([str(tmp_path), "--ranks", "2", "--redundant", "2", "-o", str(output)])
    assert "from 1.80× to 1.00×" in capsys.readouterr().out
    assert read_placements(output, 2)["moe"].held == [[0, 1, 2], [0, 1, 3]]


@pytest.mark.parametrize(
    ("recordings", "complaint"),
    [
        ([], "holds no expert-load"),
        ([[0, 0]], "holds no tokens"),
        ([[1, 2], [1, 2, 3]], "another model"),
        ([[1, -2]], "is not a recorded load"),
        ([[1]], "cannot be spread"),
    ],
)
def test_the_command_names_what_is_wrong(recordings, complaint, tmp_path):
    for rank, experts in enumerate(recordings):
        record(tmp_path, rank, experts)
    with pytest.raises(StartupError, match=complaint):
        place_experts.main([str(tmp_path), "--ranks", "2", "-o", str(tmp_path / "placement.json")])
    assert not (tmp_path / "placement.json").exists()


def test_the_output_may_be_a_link_but_not_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path, 0, [1, 2])
    (tmp_path / "link").symlink_to("placement.json")
    place_experts.main([".", "--ranks", "2", "-o", "link"])
    assert read_placements(tmp_path / "placement.json", 2)
    with pytest.raises(StartupError, match="Is a directory"):
        place_experts.main([".", "--ranks", "2", "-o", "."])


def test_the_output_replaces_neither_a_recording_nor_an_earlier_placement(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path, 0, [1, 2])
    with pytest.raises(StartupError, match="would replace the recording"):
        place_experts.main([".", "--ranks", "2", "-o", "expert-load-0.json"])
    for ranks in "21":
        place_experts.main([".", "--ranks", ranks, "-o", "placement.json"])
    assert read_placements(tmp_path / "placement.json.~1~", 2)["moe"].held == [[1], [0]]
    assert read_placements(tmp_path / "placement.json", 1)["moe"].held == [[0, 1]]


def test_the_command_does_not_import_torch():
    check = "import sys, moeserve.cli.place_experts; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('{"version": 1, "layers": {"moe": [[0], [1], [2]]}}', "on 3 ranks, but 2"),
        ('{"version": 1, "layers": {"moe": [[0], [2]]}}', "gives expert 1 of moe to no rank"),
        ('{"version": 1, "layers": {"moe": [[0, 1], []]}}', "length >= 1"),
        ('{"version": 1, "layers": {"moe": [[0], [1], ', "is not an expert placement"),
        ('{"version": 1, "layers": {"moe": {"experts": [1], "ranks": [1]}}}', "is not an expert placement"),
        (
            '{"version": 1, "layers": {"moe": [[0], [1]], "moe": [[1], [0]]}}',
            "'moe' is given 2 times in 'layers'",
        ),
        ('{"version": 2, "layers": 7}', "has version 2"),
        ("[]", "has no version"),
    ],
)
def test_a_bad_placement_is_refused(text, complaint, tmp_path):
    (tmp_path / "placement.json").write_text(text)
    with pytest.raises(StartupError, match=complaint):
        read_placements(tmp_path / "placement.json", 2)


def test_a_placement_for_another_model_is_refused():
    meshes = Meshes(expert=Group(0, 2), placements={"moe": Placement([[0], [1, 2]])})
    with pytest.raises(StartupError, match="has 3 experts for moe, and the model 4"):
        meshes.placement("moe", 4)


def test_a_damaged_recording_of_steps_is_named(tmp_path):
    (tmp_path / "expert-steps-0.safetensors").write_bytes(b"cut short")
    with pytest.raises(StartupError, match="expert-steps-0"):
        read_steps([tmp_path])


@pytest.mark.parametrize("steps", [np.ones(4, np.int32), np.ones((2, 4), np.float32), np.full((2, 4), -1)])
def test_a_recording_must_hold_tables_of_counts(steps, tmp_path):
    write_steps(tmp_path / "steps", {"moe": steps})
    with pytest.raises(StartupError, match="moe is not a table of counts"):
        read_steps([tmp_path / "steps"])
