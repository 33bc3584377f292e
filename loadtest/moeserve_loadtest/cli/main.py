"""`moeserve bench`."""

import asyncio
import io
import os
import re
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from datetime import datetime
from pathlib import Path

import uvloop

from moeserve_loadtest.cli.configure import read_loads, read_settings
from moeserve_loadtest.cli.flags import build_parser
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.report import text
from moeserve_loadtest.results.compare import Comparison, compare, regressions
from moeserve_loadtest.results.files import ResultFile, read_runs, read_together, write_keeping
from moeserve_loadtest.results.points import number, points, same_work, summary
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.run import sweep
from moeserve_loadtest.run.bench import Bench, open_bench
from moeserve_loadtest.run.console import note, plain, print_result, print_table, print_warnings
from moeserve_loadtest.settings import Load, Settings

FAILED, INTERRUPTED = 1, 130
FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".csv": "csv"}


def main(argv: list[str]) -> int:
    """Takes the words after `moeserve bench`, and returns the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a label need not fit the terminal's encoding
    parser = build_parser()
    try:
        args = parser.parse_args(
            [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in argv]
        )
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        if args.command == "report":
            return _report(args)
        if args.command == "compare":
            return _compare(args)
        if args.command == "kernels":
            raise BenchError("The kernel benchmarks run only through the `moeserve` command.")
        return uvloop.run(_measure(args))
    except (BenchError, OSError) as error:
        note(f"Error: {error}")
        return FAILED
    except (KeyboardInterrupt, asyncio.CancelledError):
        note("Interrupted.")
        return INTERRUPTED


async def _measure(args: Namespace) -> int:
    settings = read_settings(args)
    loads, runs = read_loads(args, settings.dataset), list[Run]()
    async with open_bench(settings) as bench:
        loads, file = sweep.fitting(bench, loads), _result_file(args, bench.settings, loads[0])
        note(_announcement(bench.settings, loads))
        try:
            async for run in _runs(args, bench, loads):
                if run.num_prompts:
                    runs.append(run)
                    try:
                        if file:
                            file.add(run)
                    finally:
                        _show(run, args.command, settings)
                if run.interrupted:
                    raise asyncio.CancelledError
                if not run.num_prompts:
                    note(f"Warning: no request was due within --duration at {run.load_name}.")
        finally:
            if runs and (args.command == "sweep" or len(runs) > 1):
                print_table(*summary(points(runs)))
            for finding in sweep.verdicts(runs):
                print(plain(finding))
            if runs and file and file.path.exists():
                note(f"Saved {file.path}; `moeserve bench report` makes a page of it.")
    if file and file.rescued:
        return FAILED
    searched = args.command == "sweep" and args.find_max_rate
    return 0 if any(run.meets_objective if searched else run.figures["completed"] for run in runs) else FAILED


async def _runs(args: Namespace, bench: Bench, loads: list[Load]) -> AsyncIterator[Run]:
    if args.command == "sweep" and args.find_max_rate:
        sequences = [sweep.search(bench, load, args.attainment / 100) for load in loads * args.num_runs]
    else:
        sequences = [sweep.grid(bench, loads, args.num_runs)]
    for sequence in sequences:
        async for run in sequence:
            yield run


def _announcement(settings: Settings, loads: list[Load]) -> str:
    line = f"Measuring {settings.endpoint.model} at {settings.endpoint.base_url} ({settings.backend})"
    if len(loads) == 1 and loads[0].duration and loads[0].max_concurrency:
        line += f", {loads[0].max_concurrency} requests at a time for {loads[0].duration:g} s"
    return line + "."


def _show(run: Run, command: str, settings: Settings) -> None:
    if command == "serve":
        print_result(run, settings.reporting)
    else:
        rate, ttft, tpot = (
            number(run.figure(key)) for key in ("output_throughput", "p99_ttft_ms", "p99_tpot_ms")
        )
        note(f"{run.load_name}; {run.workload_name}: {rate} tok/s, P99 TTFT {ttft} ms, P99 TPOT {tpot} ms")
    print_warnings(run)


def _result_file(args: Namespace, settings: Settings, load: Load) -> ResultFile | None:
    asked = args.save_result or args.save_detailed or args.append_result or args.result_filename
    if not asked and args.command != "sweep":
        return None
    limit = f"-concurrency{load.max_concurrency}" if load.max_concurrency else ""
    kind = "sweep" if args.command == "sweep" else f"{load.request_rate}qps{limit}"
    model = settings.endpoint.model.rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", f"{(args.label or settings.backend)[:60]}-{kind}-{model[:80]}")
    default = Path(f"{name}-{datetime.now():%Y%m%d-%H%M%S}.json")
    path = args.result_dir / (args.result_filename or default)
    if args.dataset_path and _same_file(path, Path(os.path.expanduser(args.dataset_path))):
        raise BenchError(
            f"The results would replace the prompts in {path}: choose another --result-filename."
        )
    return ResultFile(path, args.append_result)


def _same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and one.samefile(other)


def _report(args: Namespace) -> int:
    output = args.output
    kind = args.format or (FORMATS.get(output.suffix.lower()) if output else "html")
    if kind is None:
        raise BenchError(
            f"Cannot tell the format from '{output}': end it in .html, .md or .csv, or pass --format."
        )
    if output and any(_same_file(output, path) for path in args.results):
        raise BenchError(f"The report would replace the results in {output}.")
    runs = read_together(args.results)
    title = args.title or "Load test of " + ", ".join(
        dict.fromkeys(run.model_id or "a model" for run in runs)
    )
    if kind == "html":
        from moeserve_loadtest.report.page import render  # needs the extra, and is slow to import

        content, output = render(runs, title), output or Path("report.html")
    else:
        content = text.markdown(runs, title) if kind == "markdown" else text.csv_table(runs)
    if output is None:
        print(content, end="")
    else:
        write_keeping(output, content.encode(errors="replace"))
        note(f"Wrote {output}.")
    return 0


def _compare(args: Namespace) -> int:
    comparisons, unmatched = compare(read_runs(args.before), read_runs(args.after))
    for comparison in comparisons:
        _print_comparison(comparison, args.format)
    if any(len(point.runs) == 1 for one in comparisons for point in (one.before, one.after)):
        note("One run cannot show what varies between runs: --num-runs 3 gives intervals that do.")
    problems = [f"{point.title}: B did not run this load" for point in unmatched]
    if args.max_regression is None:
        for problem in problems:
            note(f"Warning: {problem}.")
        return 0
    for comparison in comparisons:
        found = regressions(comparison, args.figures, args.max_regression / 100)
        problems += [f"{comparison.before.title}: {problem}" for problem in found]
    for problem in problems:
        note(f"Regression: {problem}.")
    if not problems:
        note(f"No regression beyond {args.max_regression:g}%.")
    return FAILED if problems else 0


def _print_comparison(comparison: Comparison, kind: str) -> None:
    before, after = comparison.before, comparison.after
    if kind == "markdown":
        print(f"### {text.escape(before.title)}\n\n{text.markdown_table(*text.ratio_table(comparison))}")
    else:
        print(plain(before.title))
        print_table(*text.ratio_table(comparison))
        print()
    if not same_work(before.first, after.first):
        note(f"Warning: B ran another load ({after.title}).")
