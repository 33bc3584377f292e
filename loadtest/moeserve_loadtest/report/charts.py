"""The report's charts, each as the text of an SVG element."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.points import Point
from moeserve_loadtest.results.result import PERCENTILE_GRID, RequestTable, Run, ServerSeries, Timeline

try:
    import matplotlib
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
except ImportError as error:
    raise BenchError("An HTML report needs matplotlib: install moeserve's `report` extra.") from error

PALETTE = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
BLUE, AMBER, GREEN, RED, GREY, INK = "#2563eb", "#f59e0b", "#059669", "#dc2626", "#cbd5e1", "#475569"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eef2f6",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "lines.linewidth": 1.8,
    "legend.frameon": False,
}
THIRD, HALF, WIDE = (3.7, 2.9), (5.6, 3.3), (11.4, 3.0)
MOST_BARS = 400
TICK = FuncFormatter(lambda value, _: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}")


class Series(Struct):
    """Points that differ only in how hard they push, or only in their lengths."""

    name: str
    colour: str
    points: list[Point]
    marks: list[str]


def trade_off(series: Sequence[Series], throughput: str, latency: str, names: tuple[str, str]) -> str:
    """`latency` against `throughput`: the median as a line, and the 99th percentile dashed."""

    def draw(axes: Axes) -> None:
        for one in series:
            x, median, tail = (
                np.array([point.mean(key) for point in one.points], dtype=float)
                for key in (throughput, f"median_{latency}_ms", f"p99_{latency}_ms")
            )
            axes.plot(x, tail, "--", color=one.colour, linewidth=1, marker="o", markersize=2.5, alpha=0.65)
            axes.plot(x, median, color=one.colour, marker="o", markersize=5.5, markeredgecolor="white")
        axes.margins(x=0.07, y=0.14)
        axes.set(xlabel=names[0], ylabel=names[1])
        axes.set_xlim(left=0)
        _scale(axes, "y")
        _mark_points(axes, series)

    return _svg(HALF, draw)


def distribution(runs: Sequence[Run], colours: Sequence[str], latency: str, name: str) -> str:
    def draw(axes: Axes) -> None:
        for run, colour in zip(runs, colours, strict=True):
            values = run.percentiles_ms.get(latency, [])
            if len(values) == len(PERCENTILE_GRID):
                # A few chunks that came together would stretch the axis down to nothing.
                axes.plot(np.maximum(values, max(values[50] / 10, 0.01)), PERCENTILE_GRID, color=colour)
        axes.set(xlabel=f"{name} (ms)", ylabel="Percentile", ylim=(0, 102))
        _scale(axes, "x")

    return _svg((HALF[0], 2.6), draw)


def request_timeline(table: RequestTable, show_wait: bool, duration: float) -> str:
    """A bar for each request, or for an even sample of them."""
    rows = np.arange(0, len(table.sent), math.ceil(len(table.sent) / MOST_BARS))
    scheduled, sent, first, ended = (
        np.array(column, dtype=float)[rows]
        for column in (table.scheduled, table.sent, table.first_token, table.ended)
    )
    failed = np.array([table.failure[row] is not None for row in rows])
    width = min(9.0, 150 / len(rows) if len(rows) < 100 else 190 / len(rows))

    def draw(axes: Axes) -> None:
        bars = [(~failed, sent, first, AMBER), (~failed, first, ended, BLUE), (failed, sent, ended, RED)]
        for chosen, start, end, colour in [(rows >= 0, scheduled, sent, GREY)] * show_wait + bars:
            axes.hlines(rows[chosen] + 1, start[chosen], end[chosen], colour, linewidth=width)
        axes.plot(ended[failed], rows[failed] + 1, "x", color=RED, markersize=4, clip_on=False)
        axes.set(xlabel="Seconds", ylabel="Request", xlim=(0, duration), ylim=(len(table.sent) + 0.8, 0.2))
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(False, axis="y")

    return _svg(WIDE, draw)


def output_rate(timeline: Timeline) -> str:
    edges = np.arange(len(timeline.output_tokens_per_s) + 1) * timeline.step

    def draw(axes: Axes) -> None:
        axes.stairs(timeline.output_tokens_per_s, edges, fill=True, color=BLUE, alpha=0.12)
        axes.stairs(timeline.output_tokens_per_s, edges, baseline=None, color=BLUE, linewidth=1.4)
        _over_time(axes, "Output tokens/s", edges[-1])

    return _svg(THIRD, draw)


def queue(timeline: Timeline, server: ServerSeries | None) -> str:
    edges = np.arange(len(timeline.open_requests) + 1) * timeline.step

    def draw(axes: Axes) -> None:
        axes.stairs(timeline.open_requests, edges, fill=True, color=GREY, alpha=0.55)
        for values, colour in ((server.running, BLUE), (server.waiting, AMBER)) if server else ():
            if server and values:
                axes.plot(server.times, values, color=colour, linewidth=1.4)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        _over_time(axes, "Requests", edges[-1])

    return _svg(THIRD, draw)


def cache_use(server: ServerSeries) -> str:
    def draw(axes: Axes) -> None:
        percent = 100 * np.array(server.cache)
        axes.fill_between(server.times, percent, color=GREEN, alpha=0.12, linewidth=0)
        axes.plot(server.times, percent, color=GREEN, linewidth=1.4)
        _over_time(axes, "KV cache in use (%)", server.times[-1])

    return _svg(THIRD, draw)


def acceptance(rates: Sequence[float]) -> str:
    def draw(axes: Axes) -> None:
        bars = axes.bar(range(len(rates)), 100 * np.array(rates), color=BLUE, width=0.6)
        axes.bar_label(bars, fmt="%.0f%%", color=INK, padding=2)
        axes.set(
            xlabel="Position in the draft", ylabel="Accepted (%)", ylim=(0, 108), xticks=range(len(rates))
        )
        axes.grid(False, axis="x")

    return _svg(THIRD, draw)


def shades(count: int) -> list[str]:
    """From light loads to heavy ones."""
    colours = matplotlib.colormaps["viridis"](np.linspace(0.85, 0.05, count))
    return [BLUE] if count == 1 else [matplotlib.colors.to_hex(colour) for colour in colours]


def _over_time(axes: Axes, name: str, duration: float) -> None:
    axes.set(xlabel="Seconds", ylabel=name, xlim=(0, duration or 1))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _scale(axes: Axes, which: str) -> None:
    """Logarithmic where the values span more than a factor of 20, and otherwise from zero."""
    low, high = getattr(axes.dataLim, f"interval{which}")
    if not 0 < 20 * low < high:
        axes.set(**{f"{which}lim": (0, 1.1 * high if 0 < high < math.inf else 1)})
        return
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low / 1.8, high * 1.4)})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1, 3) if high / low < 1000 else (1,)))
    axis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="minor", length=0)


def _mark_points(axes: Axes, series: Sequence[Series]) -> None:
    """Names the load under each median, unless the name would cover another."""
    to_fraction = axes.transData + axes.transAxes.inverted()
    taken: list[np.ndarray] = []
    for one, line in zip(series, axes.lines[1::2], strict=True):
        for mark, place in zip(one.marks, np.array(line.get_xydata()), strict=True):
            spot = to_fraction.transform(place)
            if np.isfinite(spot).all() and all((abs(spot - other) > (0.08, 0.06)).any() for other in taken):
                taken.append(spot)
                style: dict[str, Any] = {"color": one.colour, "ha": "left", "va": "top", "fontsize": 8.5}
                axes.annotate(mark, place, xytext=(3, -4), textcoords="offset points", **style)


def _svg(size: tuple[float, float], draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about axes that are empty because every request failed
        figure = Figure(figsize=size)
        axes = figure.subplots()
        figure.subplots_adjust(0.72 / size[0], 0.48 / size[1], 1 - 0.16 / size[0], 1 - 0.08 / size[1])
        draw(axes)
        axes.xaxis.set_major_formatter(TICK)
        axes.yaxis.set_major_formatter(TICK)
        out = io.StringIO()
        figure.savefig(
            out, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    svg = out.getvalue()
    return re.sub(r'(?<=<g) id="[^"]*"', "", svg[svg.index("<svg") :])  # ids would repeat from chart to chart
