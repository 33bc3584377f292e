import json
from dataclasses import replace

import pytest
import torch

from moeserve.cli import tune
from moeserve.errors import StartupError
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.experts.fused import TritonExperts
from moeserve_kernels.tuning import table as tables
from moeserve_kernels.tuning.search import BucketSearch, Verdict
from tests.tuning.samples import CARD, CONFIG, FAST, SPEC, TARGET, locked, record, store


@pytest.mark.parametrize("edit", [{"device": "Card"}, {"triton": "0.1"}])
def test_results_are_not_added_to_a_table_that_is_for_something_else(folder, edit):
    store(folder / tables.file_name(tables.new_table(CARD)), {8: FAST}, **edit)
    with pytest.raises(StartupError, match="move it away: it is for"):
        tune._table_to_add_to(folder, CARD)


@pytest.mark.parametrize(
    ("counts", "complaint"), [([[1, 1, 0, 0]], "have 4 experts, not 16"), ([[0] * 16], "hold no tokens")]
)
def test_traces_that_cannot_be_used_are_refused(folder, counts, complaint):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    record(folder / "expert-steps-0.safetensors", counts)
    with pytest.raises(StartupError, match=complaint):
        tune.main([str(folder), "-dp", "4", "-ep", "--traces", str(folder)])


def small_experts(shape, selector):
    spec = replace(SPEC, live_share=shape.live_share)
    return TritonExperts(spec, TARGET), spec


@pytest.fixture
def model(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    (model / "config.json").write_text(json.dumps(CONFIG | {"num_experts": 4}))
    return model


@pytest.fixture
def output(model, monkeypatch, capsys):
    """Runs the command on two buckets of a pretend card."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: CARD)
    monkeypatch.setattr(tune, "BUCKETS", (1, 2))
    monkeypatch.setattr(Target, "detect", lambda device: TARGET)
    monkeypatch.setattr(tune, "_with_random_weights", small_experts)
    monkeypatch.setattr(tune, "compile_ahead", lambda launch: None)
    monkeypatch.setattr(BucketSearch, "run", lambda *_: Verdict((FAST, FAST), 2e-5, 1e-5, 0, True))

    def output(*flags):
        capsys.readouterr()  # what a stopped run printed
        assert tune.main([str(model), *flags]) == 0
        return " ".join(capsys.readouterr().out.split())

    return output


def test_it_says_what_it_tunes_on_and_what_it_skips(model, output):
    record(model / "expert-steps-0.safetensors", [[1, 1, 0, 0]] * 3)
    assert "Tuning on a skewed synthetic load" in output()
    skipped = output("--traces", str(model))
    assert "2 of 2 buckets are tuned already. --again" in skipped and "Tuning on" not in skipped
    assert "Tuning on the traces (layers: 1, steps: 3)" in output("--traces", str(model), "--again")


def test_a_noisy_bucket_is_left_for_the_next_run(output, monkeypatch):
    with monkeypatch.context() as patch:
        # A busy H200's figures, after an idle one's.
        times = [(548.8e-6, 467.1e-6, 429.5e-6), (24.5e-6, 25.1e-6, 1.4e-6)]
        patch.setattr(BucketSearch, "run", lambda *_: Verdict((FAST, FAST), *times.pop(), True))
        noisy = output()
    assert noisy.count("too noisy") == 1 and "The noisy buckets are not saved" in noisy
    again = output()
    assert "1 of 2 buckets are tuned already" in again and "noisy" not in again.split("The table is")[0]


def test_a_run_that_starts_over_and_is_stopped_goes_on_from_there(output, monkeypatch):
    two_shapes = "-dp", "3", "-ep"
    output()
    output(*two_shapes)
    with monkeypatch.context() as patch:
        verdicts = [Verdict((FAST, FAST), 2e-5, 1e-5, 0, True)]
        patch.setattr(BucketSearch, "run", lambda *_: verdicts.pop())
        with pytest.raises(IndexError):
            output(*two_shapes, "--again")
    resumed = output(*two_shapes)
    assert resumed.count("Tuning on") == 2 and "1 of 2 buckets are tuned already" in resumed
    assert "2 of 2 buckets are tuned already" in output()


@pytest.mark.parametrize("inner", [".", "inner"])
def test_a_folder_that_may_not_be_written_is_refused(folder, inner):
    with locked(folder), pytest.raises(StartupError, match=r"Cannot write to .*: Permission denied"):
        tune._table_to_add_to(folder / inner, CARD)


def test_without_a_gpu_it_says_so(folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match="needs a GPU"):
        tune.main([str(folder)])
