import json

import numpy as np
import pytest

from moeserve_loadtest.results.compare import compare
from moeserve_loadtest.results.confidence import from_repeats, ratio_interval, student_t
from tests.loadtest.recorded import closed_loop, save, vllm_summary


@pytest.mark.parametrize(("freedom", "tabulated"), [(1, 12.706), (2, 4.303), (5, 2.571), (30, 2.042)])
def test_critical_values_match_the_tables(freedom, tabulated):
    assert student_t(freedom) == pytest.approx(tabulated, abs=0.002)


def test_intervals_from_repeats_hold_the_true_ratio_as_often_as_they_claim():
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        low, high = ratio_interval(from_repeats(rng.normal(100, 3, 4)), from_repeats(rng.normal(120, 6, 5)))
        held += low <= 1.2 <= high
    assert 930 <= held <= 975


def test_intervals_from_single_runs_hold_the_true_ratio_and_are_narrow_enough_to_use():
    changes = [
        change
        for seed in range(30)
        for change in compare([closed_loop(seed)], [closed_loop(100 + seed, slowdown=1.25)])[0][0].changes
        if change.interval
    ]
    truth = [1.25 if change.key.endswith("_ms") else 0.8 for change in changes]
    assert np.mean([c.interval[0] <= t <= c.interval[1] for c, t in zip(changes, truth, strict=True)]) > 0.93
    assert {change.verdict for change in changes if "p99" not in change.key} == {"worse"}


@pytest.mark.parametrize(("slowdown", "status"), [(1.0, 0), (1.03, 0), (0.7, 0), (1.2, 1)])
def test_the_gate_fails_only_on_a_regression_beyond_its_tolerance(cli, tmp_path, slowdown, status):
    before = save(tmp_path / "a.json", *(closed_loop(seed) for seed in range(3)))
    after = save(tmp_path / "b.json", *(closed_loop(seed, slowdown) for seed in range(3, 6)))
    outcome = cli("compare", before, after, "--max-regression", "5%")
    assert outcome.status == status
    assert ("Median TPOT (ms) is" in outcome.err) == bool(status)
    assert cli("compare", before, after).status == 0


@pytest.mark.parametrize("fault", ["failed", "interrupted", "missing"])
def test_the_gate_is_not_passed_by_doing_less(cli, tmp_path, fault):
    runs = [closed_loop(0, concurrency=2), closed_loop(0)]
    before = save(tmp_path / "a.json", *runs)
    runs[1].figures["failed"] = 3 * (fault == "failed")
    runs[1].interrupted = fault == "interrupted"
    after = save(tmp_path / "b.json", *runs[: 1 if fault == "missing" else 2])
    outcome = cli("compare", before, after, "--max-regression", 5)
    assert (outcome.status, outcome.err.count("Regression: concurrency 4")) == (1, 1)


def test_a_folder_of_vllms_files_is_matched_to_our_sweep_by_load(cli, tmp_path):
    (folder := tmp_path / "vllm").mkdir()
    for concurrency, rate in ((4, 100.0), (2, 50.0)):
        summary = vllm_summary(concurrency, output_throughput=rate)
        (folder / f"{concurrency}.json").write_text(json.dumps(summary, indent=2), encoding="utf-16")
    runs = [closed_loop(0, concurrency=concurrency) for concurrency in (4, 2)]
    out = cli("compare", folder, save(tmp_path / "ours.json", *runs), "--format", "markdown").out
    ratios = [float(line.split("|")[4]) for line in out.splitlines() if line.startswith("| Output tok/s")]
    expected = [runs[1].figures["output_throughput"] / 50, runs[0].figures["output_throughput"] / 100]
    assert ratios == pytest.approx(expected, abs=0.001)
    assert " to " in next(line for line in out.splitlines() if "Mean TTFT" in line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(vllm_summary(format_version=2)), "line 1: format version 2 needs a newer moeserve"),
        ('{"prompt": "a"}', "line 1: this is not a result"),
        (json.dumps(vllm_summary(duration="long")), 'duration is "long", not a number'),
        (json.dumps(vllm_summary()) + '\n{"date": "2026', "line 2: invalid JSON"),
        ("", "holds no results"),
    ],
)
def test_a_file_that_is_no_result_is_refused(cli, tmp_path, content, message):
    (path := tmp_path / "a.json").write_text(content)
    outcome = cli("compare", path, path)
    assert outcome.status == 1
    assert message in outcome.err
