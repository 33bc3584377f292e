"""Counters and histograms in shared cells, and Prometheus's text format.

prometheus-client's multi-process mode takes locks for every token and milliseconds for every scrape, and an
endpoint picker scrapes twenty times a second.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

from moeserve.frontend.telemetry.shared_cells import SharedCells

Labels = Mapping[str, object]


class Counter:
    def __init__(self, cells: SharedCells, series: str) -> None:
        self._own = cells.own
        self._cell = cells.reserve()
        self._series = series

    def add(self, amount: float = 1) -> None:
        self._own[self._cell] += amount

    def lines(self, totals: list[float]) -> list[str]:
        return [f"{self._series} {totals[self._cell]}"]


class Histogram:
    def __init__(self, cells: SharedCells, name: str, labels: Labels, edges: Sequence[float]) -> None:
        self._own = cells.own
        self._edges = [float(edge) for edge in edges]
        self._first_bucket = cells.reserve(len(edges) + 1)
        self._sum = cells.reserve()
        self._buckets = [_series(f"{name}_bucket", {**labels, "le": edge}) for edge in [*self._edges, "+Inf"]]
        self._sum_series, self._count_series = (_series(name + end, labels) for end in ("_sum", "_count"))

    def observe(self, value: float) -> None:
        self._own[self._first_bucket + bisect_left(self._edges, value)] += 1
        self._own[self._sum] += value

    def lines(self, totals: list[float]) -> list[str]:
        counts = list(accumulate(map(int, totals[self._first_bucket : self._sum])))
        return [
            *(f"{bucket} {count}" for bucket, count in zip(self._buckets, counts, strict=True)),
            f"{self._sum_series} {totals[self._sum]}",
            f"{self._count_series} {counts[-1]}",
        ]


class SeriesSet:
    """Makes series that share some labels, and prints them all."""

    def __init__(self, cells: SharedCells, labels: Labels) -> None:
        self._cells = cells
        self._labels = labels
        self._families: list[tuple[str, Sequence[Counter | Histogram]]] = []

    def counter(self, name: str, meaning: str) -> Counter:
        counter = Counter(self._cells, _series(name, self._labels))
        self._families.append((_header(name, "counter", meaning), [counter]))
        return counter

    def counters(self, name: str, meaning: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        family = {
            value: Counter(self._cells, _series(name, {**self._labels, label: value})) for value in values
        }
        self._families.append((_header(name, "counter", meaning), list(family.values())))
        return family

    def histogram(self, name: str, meaning: str, edges: Sequence[float]) -> Histogram:
        histogram = Histogram(self._cells, name, self._labels, edges)
        self._families.append((_header(name, "histogram", meaning), [histogram]))
        return histogram

    def gauge_lines(self, name: str, meaning: str, *samples: tuple[Labels, float]) -> list[str]:
        """Gauges are not stored: every process knows their values."""
        lines = [f"{_series(name, {**self._labels, **labels})} {float(value)}" for labels, value in samples]
        return [_header(name, "gauge", meaning), *lines]

    def lines(self) -> list[str]:
        totals = self._cells.totals()
        lines = []
        for header, family in self._families:
            lines.append(header)
            for series in family:
                lines += series.lines(totals)
        return lines


def _header(name: str, kind: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}"


def _series(name: str, labels: Labels) -> str:
    pairs = ",".join(f'{label}="{_escape(str(value))}"' for label, value in sorted(labels.items()))
    return f"{name}{{{pairs}}}"


def _escape(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
