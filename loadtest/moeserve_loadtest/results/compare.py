"""Sets two results side by side, as ratios with confidence intervals."""

import math
from collections.abc import Sequence

from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.confidence import ratio_interval
from moeserve_loadtest.results.points import COLUMNS, Point, points, same_work
from moeserve_loadtest.results.result import Run

COMPARED = [
    "request_throughput",
    "request_goodput",
    "output_throughput",
    "total_token_throughput",
    *(f"{word}_{name}_ms" for name in ("ttft", "tpot", "itl", "e2el") for word in ("mean", "median", "p99")),
]
GATED = ("output_throughput", "median_ttft_ms", "median_tpot_ms")


class Change(Struct):
    key: str
    before: float
    after: float
    interval: tuple[float, float] | None

    @property
    def name(self) -> str:
        return COLUMNS[self.key]

    @property
    def ratio(self) -> float:
        return self.after / self.before

    @property
    def loss(self) -> float:
        """How much worse B is, as a share of A. A gain is negative."""
        return self.ratio - 1 if self.key.endswith("_ms") else 1 - self.ratio

    @property
    def is_noise(self) -> bool:
        return self.interval is not None and self.interval[0] <= 1 <= self.interval[1]

    @property
    def verdict(self) -> str:
        if self.interval is None:
            return ""
        return "within noise" if self.is_noise else "worse" if self.loss > 0 else "better"


class Comparison(Struct):
    before: Point
    after: Point
    changes: list[Change]


def compare(before: list[Run], after: list[Run]) -> tuple[list[Comparison], list[Point]]:
    """The loads that both sides ran, and those of A that B lacks. Two single loads are always compared."""
    ours, theirs = points(before), points(after)
    for side in (ours, theirs):
        if len({(point.first.label, point.first.model_id, point.first.backend) for point in side}) > 1:
            raise BenchError("Each side of a comparison must hold runs of one label, model and backend.")
    if len(ours) == len(theirs) == 1:
        return [_compare(ours[0], theirs[0])], []
    comparisons, unmatched = [], []
    for point in ours:
        matches = [other for other in theirs if same_work(point.first, other.first)]
        if matches:
            nearest = min(matches, key=lambda other: math.dist(other.first.lengths, point.first.lengths))
            comparisons.append(_compare(point, nearest))
        else:
            unmatched.append(point)
    if not comparisons:
        raise BenchError("The two results share no load: their concurrencies, rates or lengths differ.")
    return comparisons, unmatched


def regressions(comparison: Comparison, keys: Sequence[str], tolerance: float) -> list[str]:
    """A figure regresses if it is worse by more than the tolerance and noise does not explain that."""
    before, after = comparison.before, comparison.after
    found = [
        f"{change.name} is {change.loss:.1%} worse"
        for change in comparison.changes
        if change.key in keys and change.loss > tolerance and not change.is_noise
    ]
    found += [f"B has no {COLUMNS[key]}" for key in keys if before.mean(key) and after.mean(key) is None]
    if after.failure_rate > before.failure_rate:
        found.append(f"{after.failure_rate:.1%} of requests failed, up from {before.failure_rate:.1%}")
    if any(run.interrupted for run in after.runs):
        found.append("B was interrupted")
    return found


def _compare(before: Point, after: Point) -> Comparison:
    changes = []
    for key in COMPARED:
        old, new = before.estimate(key), after.estimate(key)
        if old and new and old.value > 0:
            changes.append(Change(key, old.value, new.value, ratio_interval(old, new)))
    return Comparison(before, after, changes)
