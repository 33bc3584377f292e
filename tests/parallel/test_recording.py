"""When recorded routing reaches the disk, and what happens to an earlier run's files."""

import httpx
import pytest

from moeserve.parallel import load
from moeserve.parallel.records import read_loads, read_steps
from moeserve.parallel.startup import build_meshes
from tests.support.checkpoints import write_checkpoint
from tests.support.ranks import layout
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


def test_the_files_of_ranks_that_are_gone_are_removed(tmp_path):
    stale = ["expert-load-2.json", "expert-steps-0.safetensors", "expert-steps-10.safetensors"]
    kept = ["expert-load-1.json", "expert-load-2-monday.json", "expert-load-monday-2.json", "placement.json"]
    for name in stale + kept:
        (tmp_path / name).touch()
    build_meshes(layout(dp=2, record_expert_load=str(tmp_path)), 0)
    assert {path.name for path in tmp_path.iterdir()} == {*kept, "expert-load-0.json"}
