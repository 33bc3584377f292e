"""When recorded routing reaches the disk, and what happens to an earlier run's files."""

import shutil

import httpx
import pytest
import torch

from moeserve.parallel import load
from moeserve.parallel.placement import Placement
from moeserve.parallel.records import read_loads, read_steps
from tests.support.checkpoints import write_checkpoint
from tests.support.server import running_server, wait_until

TOP_K = 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_experts_per_tok=TOP_K).folder


def complete(server, tokens):
    body = {"prompt": [5, 6, 7], "max_tokens": tokens, "ignore_eos": True}
    httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()


def tokens_of_each_step(folder):
    [recording] = read_steps([folder]).values()
    return (next(iter(recording.values())).sum(axis=1) // TOP_K).tolist()


def test_a_running_server_saves_the_last_step_at_once_and_the_rest_when_idle(model, tmp_path):
    flags = "--max-model-len=64", f"--record-expert-load={tmp_path}", "--record-expert-steps=4"
    with running_server(model, *flags) as server:
        complete(server, 6)
        assert tokens_of_each_step(tmp_path) == [3, 1, 1, 1]
        assert "holds 4 of 4 steps" in server.log
        wait_until(
            lambda: {sum(x) for x in read_loads([tmp_path]).values()} == {8 * TOP_K}, 4 * load.SAVE_SECONDS
        )


def record_run(folder, *steps, ranks=1, max_steps=0):
    """Rank 0 of a run in which each step sends these numbers of tokens to the experts."""
    counts = load.ExpertLoad(recorder=load.Recorder(folder, 0, ranks, max_steps))
    counter = counts.watch("moe", Placement.even(len(steps[0]) if steps else 2, 1), torch.device("cpu"))
    counts.start()
    for step in steps:
        counter += torch.tensor(step)
        counts.end_step()
    counts.save()


def test_restarts_add_to_the_recorded_load(tmp_path):
    record_run(tmp_path, [1, 2], [3, 4])
    record_run(tmp_path)
    record_run(tmp_path, [10, 0], [0, 20])
    assert read_loads([tmp_path]) == {"moe": [14, 26]}
    assert [path.name for path in tmp_path.iterdir()] == ["expert-load-0.json"]


@pytest.mark.parametrize("damaged", [False, True])
def test_a_load_that_cannot_be_added_to_is_kept(tmp_path, damaged):
    record_run(tmp_path, [1, 2, 3])
    if damaged:
        (tmp_path / "expert-load-0.json").write_text('{"layers": ')
    earlier = (tmp_path / "expert-load-0.json").read_bytes()
    record_run(tmp_path, [5, 6])
    assert read_loads([tmp_path]) == {"moe": [5, 6]}
    assert (tmp_path / "expert-load-0.json.~1~").read_bytes() == earlier


def test_earlier_steps_are_kept_but_not_mixed_with_new_ones(tmp_path):
    record_run(tmp_path, [1, 2], max_steps=2)
    for rank in (1, 2):
        shutil.copy(tmp_path / "expert-steps-0.safetensors", tmp_path / f"expert-steps-{rank}.safetensors")
    record_run(tmp_path, [9, 9])
    assert len(read_steps([tmp_path])) == 3
    record_run(tmp_path, [3, 4], [5, 6], ranks=2, max_steps=2)
    found = {path.name: steps["moe"].tolist() for path, steps in read_steps(tmp_path.glob("*steps*")).items()}
    assert found == {
        "expert-steps-0.safetensors": [[3, 4], [5, 6]],
        "expert-steps-0.safetensors.~1~": [[1, 2]],
        "expert-steps-1.safetensors": [[1, 2]],  # rank 1 sees to its own
        "expert-steps-2.safetensors.~1~": [[1, 2]],
    }
