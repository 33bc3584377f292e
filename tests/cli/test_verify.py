import json
import weakref

import pytest
import torch

from moeserve.checkpoint.stored import StoredWeights
from moeserve.cli import main
from moeserve.config.model import DEFAULT_MODEL
from moeserve.layers import rope
from moeserve.models import qwen3_moe
from moeserve.verify import runs
from moeserve_kernels.core.selection import Selector
from tests.models.test_glm_and_dense import GLM
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import write_published_v4
from tests.support.qwen import publish_with_vision, write_hybrid


@pytest.fixture
def verify(capsys, tmp_path):
    """Random weights predict nothing, so they get a text of their own."""
    (tmp_path / "text").write_text("The rain in the north ran down to the river, and then to the sea. " * 3)

    def run(folder, *flags):
        capsys.readouterr()
        code = main(
            ["verify", str(folder), "--json", "--text", str(tmp_path / "text"), "--tokens=64", *flags]
        )
        report = json.loads(capsys.readouterr().out)
        assert code == bool(report["faults"])
        return report

    return run


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("verify"), format="fp8", num_hidden_layers=3).folder


def test_a_sound_model_passes_and_holds_one_layer_at_a_time(verify, qwen, monkeypatch):
    held, read = [], StoredWeights.experts

    def experts(*arguments):
        assert not any(weight() is not None for weight in held)
        weights = read(*arguments)
        held.append(weakref.ref(weights[2].values))
        return weights

    monkeypatch.setattr(StoredWeights, "experts", experts)
    report = verify(qwen)
    assert not report["faults"] and report["transformers"]["kl_divergence"] < 1e-6
    assert (
        len(report["comparison"]["layers"]) == 3 * 2 * 2 and report["comparison"]["served"]["kl_divergence"]
    )


def write_flash_next(folder):
    write_hybrid(folder, "qwen4_exp_text")
    publish_with_vision(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "write",
    [
        write_published_v4,
        write_flash_next,
        lambda folder: write_checkpoint(folder, "glm_moe_dsa", "nvfp4", **GLM),
    ],
    ids=["V4", "Flash-Next", "GLM-5"],
)
def test_families_with_state_and_streams_pass(verify, tmp_path, write, monkeypatch):
    monkeypatch.setattr(runs, "CHUNK", 24)
    write(tmp_path)
    report = verify(tmp_path)
    assert not report["faults"] and report["transformers"]["kl_divergence"] < 1e-6


def everywhere(rows):
    return rows * 1.3


def in_decodes(rows):
    return rows.roll(1, 1) if len(rows) == 1 else rows


def in_a_few_rows(rows):
    return rows.index_fill(0, torch.arange(3, max(len(rows), 3), 8, device=rows.device), 0)


@pytest.mark.parametrize(
    ("operation", "fault", "named"),
    [
        ("experts", everywhere, "layer 1's MLP"),
        ("experts", in_decodes, "layer 1's MLP (decode)"),
        ("experts", in_a_few_rows, "layer 1's MLP (prompt)"),
    ],
)
def test_a_planted_fault_is_named_by_its_layer(verify, qwen, monkeypatch, operation, fault, named):
    """The self-check sees only the first layer of each shape, so it misses this."""
    build, built = Selector.build, []

    def planting(self, wanted, spec):
        kernel = build(self, wanted, spec)
        built.append(wanted.name)
        if wanted.name == operation and built.count(operation) == 2:
            sound = type(kernel).__call__
            faulty = {"__call__": lambda *arguments: fault(sound(*arguments))}
            kernel.__class__ = type("Faulty", (type(kernel),), faulty)
        return kernel

    monkeypatch.setattr(Selector, "build", planting)
    report = verify(qwen, "--no-transformers")
    assert report["faults"][0].startswith(named) and "more" not in report["faults"][0]


def test_wrong_maths_is_found_by_transformers(verify, qwen, monkeypatch):
    monkeypatch.setattr(
        qwen3_moe, "build_rope", lambda *arguments: rope.build_rope(*arguments, interleaved=True)
    )
    assert verify(qwen)["faults"] == ["in float32 the model differs from transformers'"]


def test_a_model_that_predicts_nothing_fails_on_the_default_text(qwen, capsys):
    assert main(["verify", str(qwen), "--tokens=40", "--no-transformers"]) == 1
    assert "FAILED: even in float32 the model cannot predict English" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "cause"), [("--tokens=3", "more than 32"), ("--text=/absent", "Cannot read")]
)
def test_refusals(qwen, capsys, flag, cause):
    assert main(["verify", str(qwen), flag]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.real_model
def test_granite_passes_in_fp8(capsys):
    assert main(["verify", DEFAULT_MODEL, "-q", "fp8", "--tokens=96", "--no-transformers"]) == 0
    assert capsys.readouterr().out.endswith("PASSED\n")
