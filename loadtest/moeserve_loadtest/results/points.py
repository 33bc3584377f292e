"""Gathers the repeats of each load into one point, and names and formats its figures."""

import math
from collections.abc import Sequence

from msgspec import Struct

from moeserve_loadtest.results.confidence import Estimate, from_repeats
from moeserve_loadtest.results.result import LATENCIES, Run

COLUMNS = {
    "request_throughput": "Requests/s",
    "request_goodput": "Goodput (req/s)",
    "output_throughput": "Output tok/s",
    "total_token_throughput": "Total tok/s",
} | {
    f"{statistic.lower()}_{key}_ms": f"{statistic} {name} (ms)"
    for key, (name, _) in LATENCIES.items()
    for statistic in ("Mean", "Median", "P90", "P99")
}
SUMMARY = (
    "request_throughput",
    "request_goodput",
    "output_throughput",
    "total_token_throughput",
    "median_ttft_ms",
    "p99_ttft_ms",
    "median_tpot_ms",
    "p99_tpot_ms",
    "p99_itl_ms",
    "median_e2el_ms",
)
LENGTH_TOLERANCE = 0.1  # vLLM's files give only mean lengths, which a chat template or chance can move


class Point(Struct):
    runs: list[Run]

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def title(self) -> str:
        return f"{self.first.load_name}; {self.first.workload_name}"

    @property
    def failure_rate(self) -> float:
        return self.total("failed") / max(1, self.total("failed") + self.total("completed"))

    def total(self, key: str) -> int:
        return round(sum(run.figures.get(key, 0) for run in self.runs))

    def mean(self, key: str) -> float | None:
        estimate = self.estimate(key)
        return estimate.value if estimate else None

    def estimate(self, key: str) -> Estimate | None:
        runs = [run for run in self.runs if run.figure(key) is not None]
        if len(runs) > 1:
            return from_repeats([run.figures[key] for run in runs])
        return Estimate(runs[0].figures[key], _relative_error(runs[0], key)) if runs else None


def points(runs: list[Run]) -> list[Point]:
    """An interrupted run counts only where its load has no whole one."""
    found: list[Point] = []
    for run in runs:
        point = next((point for point in found if _is_repeat(point.first, run)), None)
        if point is None:
            found.append(Point([run]))
        else:
            point.runs.append(run)
    return [Point([run for run in point.runs if not run.interrupted] or point.runs) for point in found]


def same_work(one: Run, other: Run) -> bool:
    return one.load_name == other.load_name and same_workload(one, other)


def same_workload(one: Run, other: Run) -> bool:
    if one.dataset_name and other.dataset_name:
        return one.workload_name == other.workload_name
    pairs = zip(one.lengths, other.lengths, strict=True)
    return all(math.isclose(*pair, rel_tol=LENGTH_TOLERANCE) for pair in pairs)


def summary(found: Sequence[Point]) -> tuple[list[str], list[list[str]], int]:
    """A table of the main figures: its header, its rows and how many leading columns are text."""
    keys = [key for key in SUMMARY if any(point.mean(key) is not None for point in found)]
    text = {
        "Label": [point.first.label or "" for point in found],
        "Backend": [point.first.backend for point in found],
        "Model": [point.first.model_id or "" for point in found],
    }
    text = {name: cells for name, cells in text.items() if len(set(cells)) > 1}
    text["Load"] = [point.first.load_name for point in found]
    text["Workload"] = [point.first.workload_name for point in found]
    numbers = {
        "Done": [f"{point.total('completed'):,}" for point in found],
        "Failed": [f"{point.total('failed'):,}" for point in found],
    } | {COLUMNS[key]: [number(point.mean(key)) for point in found] for key in keys}
    if any(point.first.meets_objective is not None for point in found):
        words = {True: "met", False: "missed", None: ""}
        numbers["Objective"] = [words[point.first.meets_objective] for point in found]
    columns = text | numbers
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)], len(text)


def number(value: float | None) -> str:
    """At least three significant digits, and never an exponent."""
    if value is None:
        return "–"
    return f"{value:,.{0 if value >= 100 or value == 0 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _is_repeat(one: Run, other: Run) -> bool:
    def setup(run: Run) -> tuple[object, ...]:
        return run.label, run.model_id, run.backend, run.burstiness

    return setup(one) == setup(other) and same_work(one, other)


def _relative_error(run: Run, key: str) -> float | None:
    if run.requests:
        return run.relative_errors.get(key)
    # A summary from vLLM: only a mean's error can be had, and only by taking requests as independent.
    deviation, completed = run.figures.get(key.replace("mean_", "std_")), run.figures["completed"]
    if key.startswith("mean_") and deviation is not None and completed > 1:
        return deviation / math.sqrt(completed) / run.figures[key]
    return None
