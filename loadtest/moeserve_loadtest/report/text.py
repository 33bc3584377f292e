"""Reports as Markdown and CSV, and the tables that every format shares."""

import csv
import io
import re
from collections.abc import Sequence

from moeserve_loadtest.results.compare import Comparison
from moeserve_loadtest.results.points import Point, number, points, summary
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.results.warnings import merged
from moeserve_loadtest.run.console import plain
from moeserve_loadtest.run.sweep import verdicts

Table = tuple[list[str], list[list[str]], int]  # the header, the rows and the number of leading text columns
CSV_SETTINGS = (
    "label",
    "date",
    "model_id",
    "backend",
    "dataset_name",
    "input_len",
    "output_len",
    "num_prompts",
    "request_rate",
    "burstiness",
    "max_concurrency",
    "interrupted",
    "meets_objective",
)


def markdown(runs: list[Run], title: str) -> str:
    found = points(runs)
    setup = [f"- {escape(name)}: {escape(value)}" for name, value in facts(runs).items()]
    notes = [f"- {escape(line)}" for line in verdicts(runs)]
    warnings = merged(found, [point.title for point in found])
    notes += [f"- {escape(where)}: {escape(line)}" for where, line in warnings]
    notes += [f"- {escape(point.title)}: {escape(line)}" for point in found for line in _remarks(point)]
    parts = [f"# {escape(title)}\n", "\n".join([*setup, ""]), markdown_table(*summary(found))]
    return "\n".join(parts + (["## Notes\n", "\n".join([*notes, ""])] if notes else []))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> str:
    rule = ["---" if index < text_columns else "--:" for index in range(len(header))]
    lines = [map(escape, header), rule, *(map(escape, row) for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def escape(text: str) -> str:
    text = plain(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def csv_table(runs: list[Run]) -> str:
    """One row a run, with every figure unrounded."""
    figures = list(dict.fromkeys(key for run in runs for key in run.figures if key != "format_version"))
    metadata = list(dict.fromkeys(key for run in runs for key in run.metadata))
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, [*CSV_SETTINGS, *metadata, *figures, "warnings"]))
    for run in runs:
        cells = [*(getattr(run, name) for name in CSV_SETTINGS), *map(run.metadata.get, metadata)]
        writer.writerow(map(_cell, [*cells, *map(run.figure, figures), " ".join(run.warnings)]))
    return out.getvalue()


def facts(runs: list[Run]) -> dict[str, str]:
    """What was measured, with every value that the runs have for each fact."""
    found: dict[str, dict[str, None]] = {}
    for run in runs:
        limits = ", ".join(f"{name.upper()} ≤ {limit:g} ms" for name, limit in run.goodput_limits_ms.items())
        day = re.sub(r"^(\d{4})-?(\d\d)-?(\d\d)[-T].*", r"\1-\2-\3", run.date)
        own = {
            "Label": run.label,
            "Model": run.model_id,
            "Backend": run.backend,
            "Date": day,
            "Objective": limits,
        }
        for name, value in (*own.items(), *run.metadata.items()):
            if value:
                found.setdefault(name, {})[value] = None
    return {name: ", ".join(values) for name, values in found.items()}


def ratio_table(comparison: Comparison) -> Table:
    before, after = comparison.before, comparison.after
    header = ["", f"A: {before.first.label}", f"B: {after.first.label}", "B / A", "95% interval", "B is"]
    rows = [
        [
            change.name,
            number(change.before),
            number(change.after),
            f"{change.ratio:.3f}",
            "{:.3f} to {:.3f}".format(*change.interval) if change.interval else "–",
            change.verdict,
        ]
        for change in comparison.changes
    ]
    rows.append(["Failed requests", f"{before.total('failed'):,}", f"{after.total('failed'):,}", "", "", ""])
    rows.append(["Runs", str(len(before.runs)), str(len(after.runs)), "", "", ""])
    return header, rows, 1


def _remarks(point: Point) -> list[str]:
    lines = [f"{f.count} × {f.cause}: {f.example}" for run in point.runs for f in run.failures]
    if rates := point.first.spec_decode_per_position_acceptance_rates:
        lines.append(f"Drafts accepted by position: {', '.join(f'{rate:.1%}' for rate in rates)}.")
    return list(dict.fromkeys(lines))


def _cell(value: object) -> object:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
