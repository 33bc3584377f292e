"""The comparison can be repeated from the repository: checkpoints, loads, tables and chart."""

import json
import sys
from collections import Counter

import pytest
import torch
from matplotlib.colors import to_hex

from benchmarks import race, summarize
from benchmarks.checkpoints import __main__ as checkpoints
from benchmarks.checkpoints import deepseek, weights
from benchmarks.checkpoints.__main__ import shards_of, write_tokenizer
from benchmarks.checkpoints.presets import PRESETS
from tests.loadtest.mock_server import MockServer, Script
from tests.support.server import ROOT

TALK = "2x16x4x3+shared32+turns2+sampled"


def test_a_race_sends_each_load_as_written_and_saves_its_figures(tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    write_tokenizer(folder, 1000)
    with MockServer() as server:
        flags = f"--server=mock --base-url={server.url} --results={tmp_path} --loads=2x20x3x4+rate500,{TALK}"
        race.main([str(folder), *flags.split()])
    plain, talk = server.requests[2:6], server.requests[-6:]  # each follows two warm-ups
    assert [len(seen.prompt.split()) for seen in plain] == [19] * 4  # the mock counts a start token too
    assert {word[0] for seen in plain for word in seen.prompt.split()} == {"t"}  # the checkpoint's own words
    assert {(seen.body["temperature"], seen.body["max_tokens"]) for seen in plain} == {(0, 3)}
    assert Counter(len(seen.prompt.split()) for seen in talk) == {47: 3, 67: 3}
    assert len({tuple(seen.prompt.split()[:32]) for seen in talk}) == 1
    assert {(seen.body["temperature"], seen.body["presence_penalty"]) for seen in talk} == {(0.7, 1.5)}
    first, second = json.loads((tmp_path / "tiny.mock.h200.json").read_text())["loads"]
    assert second["load"] == TALK
    assert first["total_tok_s"] / first["output_tok_s"] == pytest.approx(23 / 3, rel=1e-3)


def test_other_flags_on_one_checkpoint_can_have_a_result_of_their_own(tmp_path):
    write_tokenizer(tmp_path, 1000)
    with MockServer() as server:
        flags = f"--server=mock --base-url={server.url} --results={tmp_path} --loads=1x20x3x1"
        race.main([str(tmp_path), "--name=tiny-portable", *flags.split()])
    assert [path.name for path in tmp_path.glob("*.mock.*")] == ["tiny-portable.mock.h200.json"]


def test_a_failed_request_ends_the_race(tmp_path):
    write_tokenizer(tmp_path, 1000)
    with MockServer(lambda n: Script(fault="error" if n == 2 else None)) as server:
        flags = f"--server=mock --base-url={server.url} --results={tmp_path} --loads=1x20x3x4"
        with pytest.raises(SystemExit, match="1x20x3x4 failed"):
            race.main([str(tmp_path), *flags.split()])
    assert not list(tmp_path.glob("*.mock.*"))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("{0}/absent", "absent is not a checkpoint's folder"),
        ("{0} --loads=agent", "'agent' is not a load"),
        ("{0} --loads=chat,0x16x4x2", "'0x16x4x2' is not a load"),
        ("{0} --passes=0", "at least 1"),
        ("{0} --results={0}/tokenizer.json", "Cannot write"),
    ],
)
def test_a_mistake_is_named_before_the_server_starts(tmp_path, capsys, monkeypatch, mistake, cause):
    write_tokenizer(tmp_path, 1000)
    monkeypatch.setattr(race, "serving", lambda *_: pytest.fail("the server was started"))
    with pytest.raises(SystemExit):
        race.main(["--server=mock", f"--results={tmp_path}", *mistake.format(tmp_path).split(), "--", "true"])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "timeout", "cause"),
    [
        (["no-such-server"], 60, "Cannot run no-such-server"),
        ([sys.executable, "-c", "raise SystemExit(3)"], 60, "ended with status 3"),
        (["sleep", "60"], 0.1, "within 0.1 s"),
    ],
)
def test_a_server_that_does_not_come_up_is_explained(command, timeout, cause):
    """The mock stands for another program on the port, since it has no /health."""
    with MockServer() as other, pytest.raises(SystemExit, match=cause):
        race.serving(command, other.url, timeout).__enter__()


def test_a_refused_first_request_is_explained(monkeypatch):
    answers = iter([False, True])
    monkeypatch.setattr(race, "is_healthy", lambda url: next(answers))
    with MockServer(key="secret") as server, pytest.raises(SystemExit, match=r"first request.*401"):
        race.serving(["true"], server.url, 60).__enter__()


def test_a_race_that_breaks_off_loses_no_figures(tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    write_tokenizer(folder, 1000)
    (path := tmp_path / "tiny.mock.h200.json").write_text("earlier")
    with MockServer(lambda n: Script(fault="drop" if n >= 3 else None)) as server:
        flags = f"--server=mock --base-url={server.url} --results={tmp_path} --loads=1x20x3x2,1x30x3x2"
        with pytest.raises(SystemExit, match="1x30x3x2 failed"):
            race.main([str(folder), *flags.split()])
    assert [each["load"] for each in json.loads(path.read_text())["loads"]] == ["1x20x3x2"]
    assert (tmp_path / f"{path.name}.~1~").read_text() == "earlier"


def test_every_load_can_be_picked_by_its_title():
    assert race.parse_loads(",".join(race.LOADS.values())) == list(race.LOADS)


@pytest.mark.parametrize("text", ["localhost:8001", "http://localhost:8001/", "http://localhost:8001/v1"])
def test_a_url_may_be_written_as_for_the_load_tester(text):
    assert race.parse_url(text) == "http://localhost:8001"


def test_the_published_tables_are_those_of_the_results():
    text = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    assert "| 1 request |" in text
    assert summarize.page(text, summarize.read_races(race.RESULTS)) == text, (
        "run python -m benchmarks.summarize"
    )


def write_result(path, rates):
    keys = [key for key, _ in summarize.COLUMNS.values()]
    path.write_text(json.dumps({"loads": [{"load": load} | dict.fromkeys(keys, n) for load, n in rates]}))


def test_results_of_your_own_are_printed_and_change_no_docs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(summarize, "DOCS", tmp_path / "absent")
    write_result(tmp_path / "my3.5.moeserve.l4.json", [(TALK, 300)])
    write_result(tmp_path / "my3.5.vllm036.l4.json", [(TALK, 200)])
    summarize.main([f"--results={tmp_path}", "--gpu=l4"])
    text = capsys.readouterr().out
    assert text.startswith("### my3.5\n") and f"| {TALK} | **1.50×** | 300 / 200 |" in text
    with pytest.raises(SystemExit):
        summarize.main([f"--results={tmp_path}"])
    assert "has no CHECKPOINT.moeserve.h200.json" in capsys.readouterr().err


def test_servers_with_no_load_in_common_get_no_panel(tmp_path):
    for name, theirs in {"qwen3-30b-fp8": TALK, "dsv41-flash-slice": "1x1024x256x4"}.items():
        write_result(tmp_path / f"{name}.moeserve.h200.json", [(TALK, 300)])
        write_result(tmp_path / f"{name}.vllm036.h200.json", [(theirs, 200)])
    [axes] = summarize.chart(summarize.read_races(tmp_path)).axes
    assert axes.get_title("left") == "Qwen3-30B-A3B, FP8"


def test_a_loss_is_shown_as_one(tmp_path):
    for server, rates in {"moeserve": (300, 50), "vllm036": (200, 100)}.items():
        write_result(tmp_path / f"qwen3-30b-fp8.{server}.h200.json", zip(race.LOADS, rates, strict=False))
    races = summarize.read_races(tmp_path)
    assert "| 8 requests | **0.50×** | 50 / 100 |" in summarize.table(races[0])
    [axes] = summarize.chart(races).axes
    bars = [(bar.get_width(), to_hex(bar.get_facecolor())) for bar in axes.patches]
    assert bars == [(1.5, summarize.WIN), (0.5, summarize.LOSS)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("qwen3.5-35b-fp8 --layers 0", "at least 1"),
        ("qwen3.5-35b-fp8 --layers 41", "at most 40 layers"),
        ("qwen3.8-flash-next-slice-fp8 --experts 8", "at least 10 experts"),
        ("dsv3-slice-fp8 --experts 8", "at least 16 experts"),
        ("dsv3-slice-fp8 --experts 20", "in 8 equal groups"),
        ("dsv41-flash-slice --layers 2 --draft-head", "at least 3 layers"),
    ],
)
def test_a_checkpoint_that_could_not_load_is_not_written(tmp_path, capsys, monkeypatch, line, cause):
    monkeypatch.setattr(checkpoints, "write", lambda *_: pytest.fail("it was written"))
    with pytest.raises(SystemExit):
        checkpoints.main([*line.split(), str(tmp_path)])
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_makes_its_layers(name, monkeypatch):
    """On the meta device, where full-width tensors cost nothing."""
    monkeypatch.setattr(weights, "DEVICE", "meta")
    monkeypatch.setattr(deepseek, "DEVICE", "meta")
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    preset = PRESETS[name].cut(layers=4, experts=16).with_draft_head()
    assert preset.refusal() is None and PRESETS[name].refusal() is None
    try:
        shards = shards_of(preset, embedding_std=16)
    finally:
        weights.linear.cache_clear()
    assert len(shards) == 5 and name in summarize.CHECKPOINTS
    assert len({key.split(".experts.")[1].split(".")[0] for key in shards[3] if ".experts." in key}) == 16
    assert shards[4][f"{preset.head}.weight"].shape == (preset.text["vocab_size"], preset.text["hidden_size"])
