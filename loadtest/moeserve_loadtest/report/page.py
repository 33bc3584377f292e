"""The report as one HTML page, with no script and nothing to fetch."""

from collections.abc import Iterator

import jinja2
from markupsafe import Markup
from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.report import charts, text
from moeserve_loadtest.report.charts import Series
from moeserve_loadtest.report.text import Table
from moeserve_loadtest.results.compare import compare
from moeserve_loadtest.results.points import Point, number, points, same_work, same_workload, summary
from moeserve_loadtest.results.result import LATENCIES, Run
from moeserve_loadtest.results.warnings import merged
from moeserve_loadtest.run.sweep import verdicts

SLOWEST_SHOWN = 5
STATISTICS = ("Mean", "Median", "P90", "P99")


class Chart(Struct):
    title: str
    svg: str
    legend: list[tuple[str, str]] = []


class Card(Struct):
    name: str
    value: str
    unit: str
    where: str


class Detail(Struct):
    """One load, shown through its last run."""

    title: str
    run: Run
    repeats: int
    warnings: list[str]
    latencies: Table
    timeline: Chart | None
    panels: list[Chart]
    slowest: Table | None


def render(runs: list[Run], title: str) -> str:
    found = points(runs)
    series = _series(found)
    found = [point for one in series for point in one.points]
    names = _names(found)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moeserve_loadtest.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "svg": Markup}
    return environment.get_template("page.html").render(
        title=title,
        facts=text.facts(runs),
        cards=list(_cards(found, names)),
        verdicts=verdicts(runs),
        warnings=merged(found, names),
        summary=summary(found),
        curves=_curves(series) if len(found) > 1 else [],
        distributions=_distributions(found, names),
        comparisons=_comparisons(runs),
        details=[_detail(point, name) for point, name in zip(found, names, strict=True)],
    )


def _differences(found: list[Point]) -> list[list[str]]:
    """For each point: its label, model, backend, load and shape, each blank where all points agree."""
    runs = [point.first for point in found]
    # vLLM's mean lengths wander from run to run, so they take the name of a shape that they are close to.
    named = sorted(runs, key=lambda run: run.dataset_name is None)
    shapes = [next(other.workload_name for other in named if same_workload(run, other)) for run in runs]
    rows = [
        (r.label, r.model_id, r.backend, r.load_name, shape) for r, shape in zip(runs, shapes, strict=True)
    ]
    varies = [len(set(column)) > 1 for column in zip(*rows, strict=True)]
    return [[(cell or "") * shown for cell, shown in zip(row, varies, strict=True)] for row in rows]


def _names(found: list[Point]) -> list[str]:
    pairs = zip(found, _differences(found), strict=True)
    return [" · ".join(filter(None, parts)) or point.title for point, parts in pairs]


def _series(found: list[Point]) -> list[Series]:
    by_length = (
        len({point.first.load_name for point in found})
        == 1
        < len({point.first.workload_name for point in found})
    )
    groups: dict[str, list[Point]] = {}
    for point, (*setup, _, shape) in zip(found, _differences(found), strict=True):
        groups.setdefault(" · ".join(filter(None, [*setup, "" if by_length else shape])), []).append(point)
    series = []
    for index, (name, group) in enumerate(groups.items()):
        group.sort(key=lambda p: (p.first.request_rate, p.first.max_concurrency or 1 << 62, p.first.lengths))
        marks = [_mark(point.first, by_length) for point in group]
        series.append(Series(name, charts.PALETTE[index % len(charts.PALETTE)], group, marks))
    return series


def _mark(run: Run, by_length: bool) -> str:
    if by_length:
        return "{:,}/{:,}".format(*run.lengths)
    if run.request_rate < float("inf"):
        return f"{run.request_rate:.3g}/s"
    return f"×{run.max_concurrency}" if run.max_concurrency else ""


def _cards(found: list[Point], names: list[str]) -> Iterator[Card]:
    several = len(found) > 1
    for name, key, unit, best, word in (
        ("output throughput", "output_throughput", "tok/s", max, "Highest"),
        ("total throughput", "total_token_throughput", "tok/s", max, "Highest"),
        ("median TTFT", "median_ttft_ms", "ms", min, "Lowest"),
        ("median TPOT", "median_tpot_ms", "ms", min, "Lowest"),
    ):
        pairs = zip(found, names, strict=True)
        if known := [(value, where) for point, where in pairs if (value := point.mean(key)) is not None]:
            value, where = best(known)
            yield Card(
                f"{word} {name}" if several else name[0].upper() + name[1:],
                number(value),
                unit,
                where * several,
            )
    done, failed = (sum(point.total(key) for point in found) for key in ("completed", "failed"))
    yield Card("Requests completed", f"{done:,}", "", f"{failed:,} failed" if failed else "none failed")


def _curves(series: list[Series]) -> list[Chart]:
    legend = [(one.colour, one.name) for one in series if len(series) > 1]
    found = [point for one in series for point in one.points]
    return [
        Chart(title, charts.trade_off(series, "output_throughput", key, ("Output tokens/s", axis)), legend)
        for key, title, axis in (
            ("tpot", "Time per output token", "TPOT (ms)"),
            ("ttft", "Time to first token", "TTFT (ms)"),
        )
        if any(point.mean(f"median_{key}_ms") for point in found)
    ]


def _distributions(found: list[Point], names: list[str]) -> tuple[list[Chart], list[tuple[str, str]]]:
    known = [
        (point.runs[-1], name)
        for point, name in zip(found, names, strict=True)
        if point.runs[-1].percentiles_ms
    ]
    runs, colours = [run for run, _ in known], charts.shades(len(known))
    panels = [
        Chart(title.partition(" (")[0].capitalize(), charts.distribution(runs, colours, key, name))
        for key, (name, title) in LATENCIES.items()
        if any(key in run.percentiles_ms for run in runs)
    ]
    return panels, [
        (colour, name) for colour, (_, name) in zip(colours, known, strict=True) if len(known) > 1
    ]


def _comparisons(runs: list[Run]) -> list[tuple[str, Table]]:
    """Ratios, if the runs have exactly two labels and share loads."""
    labels = list(dict.fromkeys(run.label for run in runs))
    if len(labels) != 2:
        return []
    try:
        found, _ = compare(*([run for run in runs if run.label == label] for label in labels))
    except BenchError:
        return []
    return [
        (one.before.title, text.ratio_table(one))
        for one in found
        if same_work(one.before.first, one.after.first)
    ]


def _detail(point: Point, title: str) -> Detail:
    run, timeline = point.runs[-1], None
    if run.requests and run.requests.sent:
        legend = [(charts.GREY, "waiting in the client")] * run.is_scheduled
        legend += [(charts.AMBER, "before the first token"), (charts.BLUE, "streaming")]
        legend += [(charts.RED, "failed")] * bool(run.failures)
        sampled = " (an even sample)" * (len(run.requests.sent) > charts.MOST_BARS)
        svg = charts.request_timeline(run.requests, run.is_scheduled, run.figures["duration"])
        timeline = Chart(f"Requests{sampled}", svg, legend)
    warnings = list(dict.fromkeys(warning for repeat in point.runs for warning in repeat.warnings))
    return Detail(
        title,
        run,
        len(point.runs),
        warnings,
        _latency_table(run),
        timeline,
        list(_panels(run)),
        _slowest(run),
    )


def _panels(run: Run) -> Iterator[Chart]:
    server = run.server
    if run.timeline:
        yield Chart("Output", charts.output_rate(run.timeline))
        legend = [(charts.GREY, "open"), (charts.BLUE, "running"), (charts.AMBER, "waiting")]
        title = "Server queue" if server else "Open requests"
        yield Chart(title, charts.queue(run.timeline, server), legend if server else [])
    if server and server.cache:
        yield Chart("Server cache", charts.cache_use(server))
    if rates := run.spec_decode_per_position_acceptance_rates:
        yield Chart("Draft acceptance by position", charts.acceptance(rates))


def _latency_table(run: Run) -> Table:
    names = {key: name for key, (name, _) in LATENCIES.items()}
    if run.is_scheduled:
        names |= {"scheduled_ttft": "TTFT from arrival", "scheduled_e2el": "E2EL from arrival"}
    rows = [
        [name, *(number(run.figure(f"{word.lower()}_{key}_ms")) for word in STATISTICS)]
        for key, name in (names | {"send_lag": "Send lag"}).items()
        if run.figure(f"mean_{key}_ms")
    ]
    return ["Latency (ms)", *STATISTICS], rows, 1


def _slowest(run: Run) -> Table | None:
    table = run.requests
    if not table or not table.prompt:
        return None
    done = [(row, first) for row, first in enumerate(table.first_token) if first and not table.failure[row]]
    done.sort(key=lambda entry: table.sent[entry[0]] - table.ended[entry[0]])
    rows = [
        [
            table.prompt[row],
            f"{table.input_tokens[row]:,}",
            f"{table.output_tokens[row]:,}",
            *(number(1000 * (moment - table.sent[row])) for moment in (first, table.ended[row])),
        ]
        for row, first in done[:SLOWEST_SHOWN]
    ]
    return ["Slowest requests", "In", "Out", "TTFT (ms)", "E2EL (ms)"], rows, 1
