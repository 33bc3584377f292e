"""Files that release 0.1.0 wrote open whole, and the programs from its manual run."""

import json
from pathlib import Path

import pytest
import safetensors.numpy
import torch

from moeserve.cli import place_experts
from moeserve.parallel.records import by_run, read_loads, read_placements, read_steps
from moeserve_kernels.tuning.table import read_table
from moeserve_loadtest.cli.main import main as bench
from moeserve_loadtest.results.files import encode, read_runs
from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server

STORED = Path(__file__).with_name("0.1.0")


def raw(name):
    return json.loads((STORED / name).read_text())


def run_program(name, replacements=()):
    """They are kept as text, so that no formatter touches them."""
    source, variables = (STORED / f"{name}.py.txt").read_text(), {}
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    exec(source, variables)
    return variables


def test_the_tuning_table():
    name = "tuning/nvidia-h200-triton-3.6.0.json"
    expected = {key: {int(n): tile for n, tile in tiles.items()} for key, tiles in raw(name)["tiles"].items()}
    table = read_table(STORED / name)
    assert (table.device, table.tiles) == ("NVIDIA H200", expected)


def test_the_expert_load_and_its_steps():
    loads = read_loads([STORED / "load"])
    assert len(loads) == 4
    assert loads["model.layers.0.mlp.experts"] == [258, 1, 2, 4, 263, 10, 250, 2, 2, 0, 0, 3]
    [ranks] = by_run(read_steps([STORED / "load"]))
    assert len(ranks) == 2
    for rank, steps in enumerate(ranks):
        expected = safetensors.numpy.load_file(STORED / f"load/expert-steps-{rank}.safetensors")
        assert {name: x.tolist() for name, x in steps.items()} == {
            name: expected[name].tolist() for name in loads
        }


def test_the_placement_opens_and_is_what_its_load_still_gives(tmp_path):
    placements = read_placements(STORED / "placement.json", ranks=2)
    assert {name: placement.held for name, placement in placements.items()} == raw("placement.json")["layers"]
    place_experts.main([str(STORED / "load"), "--ranks=2", "--redundant=2", f"--output={tmp_path / 'new'}"])
    assert read_placements(tmp_path / "new", ranks=2) == placements


def test_the_load_test_result(capsys):
    stored, [run] = raw("result.json"), read_runs(STORED / "result.json")
    read = json.loads(encode(run))
    # The two lists are only for vLLM's tools. The stored peak is under the mean, and is raised to it.
    differing = {key for key in stored if read.get(key) != stored[key]}
    assert differing == {"label", "latencies", "queue_times", "max_output_tokens_per_s"}
    assert read["max_output_tokens_per_s"] == stored["output_throughput"]
    assert bench(["report", str(STORED / "result.json"), "--format=markdown"]) == 0
    assert "| 20 in, 6 out | 7 | 0 | 23.6 | 142 |" in capsys.readouterr().out


def test_the_sparse_attention_program():
    found = run_program("sparse-attention")
    assert (found["output"].shape, found["log_sum_exp"].shape) == ((2, 128, 512), (2, 128))
    alone = found["output"][1].float()  # the second query lists one row, so every head gives that row's value
    torch.testing.assert_close(alone, alone[:1].expand_as(alone))
    assert 0.8 < alone.std() < 1.2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_fake_model(tmp_path_factory.mktemp("model"))
    with running_server(model, "--max-model-len=256", fake=True) as server:
        yield server


def test_the_http_program(server, capsys):
    reply = run_program("http-api", [("http://127.0.0.1:8000", server.url)])["reply"]
    assert reply.usage.completion_tokens > 0
    assert capsys.readouterr().out == reply.choices[0].message.content + "\n" != "\n"


def test_the_grpc_program(server, capsys):
    run_program("grpc-api", [("127.0.0.1:50051", server.grpc_address)])
    assert capsys.readouterr().out
