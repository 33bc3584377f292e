"""Turns a run's records into its figures. Latencies cover successful requests only."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from moeserve_loadtest.results import confidence
from moeserve_loadtest.results.records import Record
from moeserve_loadtest.results.result import LATENCIES, PERCENTILE_GRID, Failure, RequestTable, Run, Timeline
from moeserve_loadtest.run.generator import Outcome
from moeserve_loadtest.settings import Reporting

STANDARD_PERCENTILES = (90, 99)
MOST_TIMELINE_STEPS = 200
SHORTEST_TIMELINE_STEP = 0.5


def analyse(run: Run, outcome: Outcome, reporting: Reporting) -> None:
    """Fills in everything in `run` that follows from the records."""
    done = [record for record in outcome.records if record.failure is None]
    samples = _samples_ms(done, outcome.records)
    arrivals, tokens = _token_arrivals(done, outcome.start)
    run.figures = _throughput(outcome, done) | _peaks(outcome, arrivals, tokens)
    if reporting.goodput:
        good = sum(meets(record, reporting.goodput) for record in done)
        run.figures["request_goodput"] = good / outcome.duration
        on_time = sum(meets(record, reporting.goodput, record.wait) for record in done)
        run.figures["objective_attainment"] = on_time / max(1, len(outcome.records))
    for name, values in samples.items():
        run.figures |= _statistics(name, values, (*STANDARD_PERCENTILES, *reporting.percentiles))
    measured = {name: samples[name] for name in LATENCIES if len(samples[name])}
    run.percentiles_ms = {name: _round(np.percentile(ms, PERCENTILE_GRID)) for name, ms in measured.items()}
    run.relative_errors = confidence.relative_errors(measured, arrivals, tokens, outcome.duration, len(done))
    run.failures = _failures(outcome.records)
    run.requests = _request_table(outcome, reporting.detailed)
    run.timeline = _timeline(outcome, arrivals, tokens)
    run.lists = _vllm_lists(outcome.records, reporting.detailed)


def meets(record: Record, limits_ms: dict[str, float], wait: float = 0.0) -> bool:
    seconds = {"ttft": record.ttft + wait, "tpot": record.tpot, "e2el": record.e2el + wait}
    return all(seconds[name] <= limit / 1000 for name, limit in limits_ms.items())


def _samples_ms(done: list[Record], records: list[Record]) -> dict[str, np.ndarray]:
    seconds = {
        "ttft": [record.ttft for record in done],
        "tpot": [record.tpot for record in done if record.output_tokens > 1],
        "itl": np.concatenate([[], *(np.diff(record.times) for record in done)]),
        "e2el": [record.e2el for record in done],
        "scheduled_ttft": [record.wait + record.ttft for record in done],
        "scheduled_e2el": [record.wait + record.e2el for record in done],
        "send_lag": [record.sent - record.ready for record in records],
    }
    return {name: 1000 * np.asarray(values, dtype=float) for name, values in seconds.items()}


def _statistics(name: str, values: np.ndarray, percentiles: Iterable[float]) -> dict[str, float]:
    values = values if len(values) else np.zeros(1)
    points = {"median": 50.0} | {f"p{percentile:g}": percentile for percentile in sorted(percentiles)}
    found = {"mean": values.mean(), "std": values.std()}
    found |= zip(points, np.percentile(values, list(points.values())), strict=True)
    return {f"{statistic}_{name}_ms": float(value) for statistic, value in found.items()}


def _throughput(outcome: Outcome, done: list[Record]) -> dict[str, float]:
    asked, answered = sum(r.input_tokens for r in done), sum(r.output_tokens for r in done)
    figures = {
        "duration": outcome.duration,
        "completed": len(done),
        "failed": len(outcome.records) - len(done),
        "total_input_tokens": asked,
        "total_output_tokens": answered,
        "request_throughput": len(done) / outcome.duration,
        "input_throughput": asked / outcome.duration,
        "output_throughput": answered / outcome.duration,
        "total_token_throughput": (asked + answered) / outcome.duration,
    }
    if cached := [record.cached_tokens for record in done if record.cached_tokens is not None]:
        figures["total_cached_tokens"] = sum(cached)
    if chunks := sum(len(record.times) for record in done):
        figures["tokens_per_chunk"] = answered / chunks
    return figures


def _token_arrivals(done: list[Record], start: float) -> tuple[np.ndarray, np.ndarray]:
    """When each chunk came, and its tokens: as the server counted them, or else an equal share."""

    def shares(record: Record) -> np.ndarray:
        if record.totals and record.totals[-1] == record.output_tokens:
            return np.diff(record.totals, prepend=0)
        return np.full(len(record.times), record.output_tokens / len(record.times))

    arrivals = np.concatenate([[], *(record.times for record in done)]) - start
    return arrivals, np.concatenate([[], *map(shares, done)])


def _open_requests(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """The moments at which the number of open requests changes, and the number after each."""
    moments = np.array([r.ended for r in outcome.records] + [r.sent for r in outcome.records])
    order = np.argsort(moments, kind="stable")
    return moments[order] - outcome.start, np.cumsum(np.repeat([-1, 1], len(outcome.records))[order])


def _peaks(outcome: Outcome, arrivals: np.ndarray, tokens: np.ndarray) -> dict[str, float]:
    first_sent = outcome.records[0].sent - outcome.start if outcome.records else 0.0
    each_second = np.bincount((arrivals - first_sent).astype(int), weights=tokens)
    # A run's last second is seldom whole, so the fullest second can hold less than the mean.
    mean = sum(record.output_tokens for record in outcome.records if not record.failure) / outcome.duration
    return {
        "max_output_tokens_per_s": max(round(float(each_second.max(initial=0)), 2), mean),
        "max_concurrent_requests": int(_open_requests(outcome)[1].max(initial=0)),
    }


def _timeline(outcome: Outcome, arrivals: np.ndarray, tokens: np.ndarray) -> Timeline:
    # A step that held only a few chunks would show their rhythm rather than the rate.
    steps = int(min(MOST_TIMELINE_STEPS, outcome.duration / SHORTEST_TIMELINE_STEP, len(arrivals) / 20)) or 1
    edges, step = np.linspace(0, outcome.duration, steps + 1, retstep=True)
    moments, levels = _open_requests(outcome)
    moments, levels = np.append(0, moments), np.append(0, levels)
    request_seconds = np.append(0, np.cumsum(np.diff(moments) * levels[:-1]))
    return Timeline(
        float(step),
        _round(np.histogram(arrivals, edges, weights=tokens)[0] / step),
        _round(np.diff(np.interp(edges, moments, request_seconds)) / step),
    )


def _failures(records: list[Record]) -> list[Failure]:
    examples = {record.failure: record.error for record in reversed(records)}
    counts = Counter(record.failure for record in records if record.failure)
    return [Failure(cause, count, examples[cause]) for cause, count in counts.most_common()]


def _request_table(outcome: Outcome, detailed: bool) -> RequestTable:
    records = outcome.records

    def since_start(moment: float) -> float:
        return round(moment - outcome.start, 5)

    return RequestTable(
        scheduled=[since_start(record.scheduled) for record in records],
        sent=[since_start(record.sent) for record in records],
        first_token=[since_start(record.times[0]) if record.times else None for record in records],
        ended=[since_start(r.ended if r.failure else r.times[-1]) for r in records],
        input_tokens=[record.input_tokens for record in records],
        output_tokens=[record.output_tokens for record in records],
        failure=[record.failure for record in records],
        prompt=[record.prompt for record in records] if detailed else [],
    )


def _vllm_lists(records: list[Record], detailed: bool) -> dict[str, list]:
    lists: dict[str, list] = {
        "latencies": [0.0 if record.failure else record.e2el for record in records],
        "queue_times": [record.wait for record in records],
    }
    if detailed:
        lists |= {
            "input_lens": [record.input_tokens for record in records],
            "output_lens": [0 if record.failure else record.output_tokens for record in records],
            "start_times": [record.sent for record in records],
            "ttfts": [record.ttft if record.times else 0.0 for record in records],
            "itls": [np.diff(record.times).round(6).tolist() for record in records],
            "generated_texts": [record.text for record in records],
            "errors": [record.error for record in records],
        }
    return lists


def _round(values: np.ndarray) -> list[float]:
    return list(values.round(3).tolist())
