"""What the terminal shows: figures on standard output, progress and notes on standard error."""

import asyncio
import contextlib
import re
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from moeserve_loadtest.results.result import LATENCIES, Run
from moeserve_loadtest.run.generator import LoadGenerator
from moeserve_loadtest.settings import Reporting

WIDTH = 50
REFRESH_SECONDS, LOG_SECONDS = 0.5, 10.0
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# The names and layout are those of `vllm bench serve`, which scripts search for.
TOTALS = {
    "Benchmark duration (s)": "duration",
    "Total input tokens": "total_input_tokens",
    "Total cached tokens": "total_cached_tokens",
    "Total generated tokens": "total_output_tokens",
    "Request throughput (req/s)": "request_throughput",
    "Request goodput (req/s)": "request_goodput",
    "Output token throughput (tok/s)": "output_throughput",
    "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "Peak concurrent requests": "max_concurrent_requests",
    "Total token throughput (tok/s)": "total_token_throughput",
    "Tokens per chunk": "tokens_per_chunk",
    "Preemptions": "preemptions",
}
DRAFTS = {
    "Acceptance rate (%)": "spec_decode_acceptance_rate",
    "Acceptance length": "spec_decode_acceptance_length",
    "Drafts": "spec_decode_num_drafts",
    "Draft tokens": "spec_decode_draft_tokens",
    "Accepted tokens": "spec_decode_accepted_tokens",
}


def plain(text: str) -> str:
    """Labels and servers' messages must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(" ", text)


def note(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_warnings(run: Run) -> None:
    for warning in run.warnings:
        note(f"Warning: {warning}")
    for failure in run.failures:
        note(f"  {failure.count} × {failure.cause}: {failure.example}")


def print_result(run: Run, reporting: Reporting) -> None:
    lines: list[str] = []
    for title, rows in _sections(run, reporting):
        lines.append(title.center(WIDTH, "-" if lines else "="))
        for name, value in rows.items():
            if value is not None:
                lines.append(f"{name + ':':<40} {value if isinstance(value, int) else f'{value:.2f}':<10}")
    print("\n".join(lines), "=" * WIDTH, sep="\n", flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        width = max([9, *(len(row[index]) for row in rows)])
        title = Text("\n".join(textwrap.wrap(plain(name), width, break_long_words=False)))
        table.add_column(title, justify="left" if index < text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=1000).print(table)  # a narrow terminal may wrap it, but no digit is cut


def _sections(run: Run, reporting: Reporting) -> Iterator[tuple[str, dict[str, float | None]]]:
    figure = run.figures.get
    head = {
        "Successful requests": figure("completed"),
        "Failed requests": figure("failed"),
        "Maximum request concurrency": run.max_concurrency,
        "Request rate configured (RPS)": run.request_rate if run.request_rate < float("inf") else None,
    }
    yield " Serving Benchmark Result ", head | {name: figure(key) for name, key in TOTALS.items()}
    statistics = ["Mean", "Median", *(f"P{percentile:g}" for percentile in reporting.percentiles)]

    def latency(key: str, name: str) -> dict[str, float | None]:
        return {f"{word} {name} (ms)": figure(f"{word.lower()}_{key}_ms") for word in statistics}

    for key in reporting.printed:
        yield LATENCIES[key][1], latency(key, LATENCIES[key][0])
    if run.is_scheduled:
        rows = latency("scheduled_ttft", "scheduled TTFT") | latency("scheduled_e2el", "scheduled E2EL")
        yield "From the Scheduled Arrival", rows
    yield (
        "Load Generator",
        latency("send_lag", "send lag") | {"CPU (% of a core)": 100 * run.figures["client_cpu"]},
    )
    if figure("spec_decode_num_drafts"):
        yield "Speculative Decoding", {name: figure(key) for name, key in DRAFTS.items()}
    if rates := run.spec_decode_per_position_acceptance_rates:
        yield "Per-position acceptance (%)", {f"  Position {n}": 100 * rate for n, rate in enumerate(rates)}
    if run.failures:
        yield "Failures", {failure.cause: failure.count for failure in run.failures}


@contextlib.contextmanager
def progress(
    generator: LoadGenerator, title: str, requests: int | None, duration: float | None, enabled: bool
) -> Iterator[None]:
    """A live bar on a terminal, and a line now and then in a log."""
    console = Console(stderr=True)
    text = TextColumn("{task.fields[status]}", markup=False)
    columns = (TextColumn(title, markup=False), BarColumn(20), TimeElapsedColumn(), text)
    live = enabled and console.is_terminal
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not live)
    row = bar.add_task(title, total=1.0, status="")

    async def show() -> None:
        start, seen, tokens, failed = time.perf_counter(), 0, 0, 0
        while enabled:
            await asyncio.sleep(REFRESH_SECONDS if live else LOG_SECONDS)
            new, seen = generator.records[seen:], len(generator.records)
            tokens += sum(record.output_tokens for record in new if not record.failure)
            failed += sum(bool(record.failure) for record in new)
            elapsed = time.perf_counter() - start
            done = f"{seen:,}/{requests:,}" if requests else f"{seen:,}"
            status = f"{done} done, {generator.open_requests:,} open, {failed:,} failed"
            status += f", {tokens / elapsed:,.0f} tok/s"
            if live:
                share = max(
                    seen / requests if requests else 0, min(elapsed / duration, 0.99) if duration else 0
                )
                bar.update(row, completed=share, status=status, refresh=True)
            else:
                note(f"{title}: {status}")

    task = asyncio.create_task(show())
    try:
        with bar if live else contextlib.nullcontext():
            yield
    finally:
        task.cancel()
