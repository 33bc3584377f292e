"""Sequences of runs: a grid of loads, or a search for the highest rate that meets an objective."""

import math
from collections.abc import AsyncIterator

import numpy as np
from msgspec.structs import replace

from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.results.warnings import CLIENT_BOUND
from moeserve_loadtest.run.bench import Bench
from moeserve_loadtest.run.console import note
from moeserve_loadtest.settings import Load

PRECISION = 1.05  # the search ends when the rates that passed and failed are this close
MOST_DOUBLINGS, MOST_HALVINGS = 12, 5
FEWEST_REQUESTS = 10
# How far a run may fall behind its schedule each second. More means that a longer run would fail.
MOST_DRIFT = 0.05


def fitting(bench: Bench, loads: list[Load]) -> list[Load]:
    """The loads that fit the server's context. The others are skipped with a note, unless that is all."""
    problems = [bench.workload.overflow(load) for load in loads]
    if all(problems):
        raise BenchError(str(problems[0]))
    for problem in dict.fromkeys(filter(None, problems)):
        note(f"Skipped: {problem}")
    return [load for load, problem in zip(loads, problems, strict=True) if not problem]


async def grid(bench: Bench, loads: list[Load], repeats: int) -> AsyncIterator[Run]:
    """Each pass covers every load, so drift in the server touches all alike."""
    schedule = loads * repeats
    for number, load in enumerate(schedule, start=1):
        yield await bench.measure(load, f"Run {number}/{len(schedule)}" if len(schedule) > 1 else "Running")


async def search(bench: Bench, load: Load, attainment: float) -> AsyncIterator[Run]:
    """Doubles or halves the load's rate until the objective changes sides, then bisects."""
    passed, failed, rate = 0.0, math.inf, load.request_rate
    lowest, highest = rate / 2**MOST_HALVINGS, rate * 2**MOST_DOUBLINGS
    while failed > passed * PRECISION and lowest <= rate <= highest:
        trial = replace(load, request_rate=rate)
        if load.duration and rate * load.duration < FEWEST_REQUESTS:
            trial = replace(trial, num_prompts=FEWEST_REQUESTS, duration=None)
        run = await bench.measure(trial, f"Trying {rate:.4g} req/s")
        if not run.interrupted:
            run.meets_objective = run.figures["objective_attainment"] >= attainment
        if run.meets_objective and not _keeps_up(run):
            run.meets_objective = False
            run.warnings.append("Counted as a miss: the wait for a first token was still growing at the end.")
        yield run
        passed, failed = (rate, failed) if run.meets_objective else (passed, rate)
        rate = 2 * passed if math.isinf(failed) else math.sqrt(passed * failed) if passed else failed / 2


def verdicts(runs: list[Run]) -> list[str]:
    """What each search among the runs found."""
    searches: dict[tuple[object, ...], list[Run]] = {}
    for run in runs:
        if run.meets_objective is not None:
            searches.setdefault((run.label, run.workload_name, run.max_concurrency), []).append(run)
    return [_verdict(trials) for trials in searches.values()]


def _verdict(runs: list[Run]) -> str:
    failed = [run for run in runs if not run.meets_objective]
    lowest_failure = min((run.request_rate for run in failed), default=math.inf)
    passed = [run for run in runs if run.request_rate < lowest_failure]
    if not passed:
        return f"No rate met the objective, down to {lowest_failure:.4g} req/s ({runs[0].workload_name})."
    best = max(run.request_rate for run in passed)
    found = f"Highest rate that meets the objective: {best:.4g} req/s ({runs[0].workload_name})."
    if not failed:
        return f"{found} No rate failed, so the limit is higher."
    limit = min(failed, key=lambda run: run.request_rate)
    doubt = f" {CLIENT_BOUND} there." if any(CLIENT_BOUND in warning for warning in limit.warnings) else ""
    return f"{found} It failed at {limit.request_rate:.4g} req/s.{doubt}"


def _keeps_up(run: Run) -> bool:
    """Compares the wait for a first token in the run's last third with that in its middle third."""
    assert run.requests is not None
    pairs = zip(run.requests.scheduled, run.requests.first_token, strict=True)
    waits = np.array(sorted((due, first - due) for due, first in pairs if first is not None))
    if len(waits) < FEWEST_REQUESTS:
        return True
    _, middle, last = (np.median(third, axis=0) for third in np.array_split(waits, 3))
    elapsed, growth = last - middle
    return bool(growth <= MOST_DRIFT * elapsed)
