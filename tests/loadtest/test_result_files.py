"""Nothing that was measured or supplied is lost when results are saved."""

import json
import resource
import tempfile

import pytest

from moeserve_loadtest.results.files import read_runs
from tests.loadtest.mock_server import MockServer
from tests.loadtest.recorded import closed_loop, save


@pytest.fixture
def serve(cli):
    with MockServer() as server:
        yield lambda *words: cli(
            "serve", "--base-url", server.url, "--num-prompts=2", "--output-len=2", *words
        )


def labels(path):
    return [run.label for run in read_runs(path)]


def test_an_earlier_result_is_set_aside_or_appended_to(serve, tmp_path):
    serve("--result-filename=r.json", "--label=a")
    assert "kept as r.json.~1~" in serve("--result-filename=r.json", "--label=b", "--num-runs=2").err
    serve("--result-filename=r.json", "--label=c", "--append-result")
    assert labels(tmp_path / "r.json.~1~") == ["a"]
    assert labels(tmp_path / "r.json") == labels(tmp_path) == ["b", "b", "c"]


@pytest.mark.parametrize("append", [[], ["--append-result"]])
def test_the_dataset_is_never_the_result_file(serve, tmp_path, append):
    (tmp_path / "p.json").write_text('{"prompt": "Hello"}')
    (tmp_path / "link.json").symlink_to("p.json")
    outcome = serve("--dataset-path=p.json", "--result-filename=link.json", *append)
    assert (outcome.status, "would replace the prompts" in outcome.err) == (1, True)
    assert json.loads((tmp_path / "p.json").read_text()) == {"prompt": "Hello"}


@pytest.mark.parametrize("kind", ["other", "utf-16"])
def test_a_file_that_appending_would_spoil_is_refused(serve, tmp_path, kind):
    path = save(tmp_path / "r.json", closed_loop(0))
    content = b'{"prompt": "Hello"}' if kind == "other" else path.read_text().encode("utf-16")
    path.write_bytes(content)
    assert "Cannot append" in serve("--result-filename=r.json", "--append-result").err
    assert path.read_bytes() == content


def test_a_failed_append_leaves_the_file_whole_and_the_run_is_saved_elsewhere(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = save(tmp_path / "r.json", closed_loop(0))
    earlier = path.read_bytes() + b" " * 2**24  # the limit below binds pytest's own files too
    path.write_bytes(earlier)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) + 100, limits[1]))
    try:
        outcome = serve("--result-filename=r.json", "--append-result", "--label=new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (outcome.status, "Serving Benchmark Result" in outcome.out) == (1, True)
    assert path.read_bytes() == earlier
    [spare] = tmp_path.glob("moeserve-bench-*/r.json")
    assert str(spare) in outcome.err and labels(spare) == ["new"]
