"""How far a figure might move if its run were repeated."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

BATCHES = 10
BATCH_FREEDOM = 6  # what the successive differences of ten batches are worth
FEWEST_REQUESTS = 10
CONFIDENCE = 0.95
THROUGHPUTS = ("request_throughput", "output_throughput", "total_token_throughput")


class Estimate(Struct, frozen=True):
    value: float
    relative_error: float | None = None  # the standard error over the value
    freedom: float = BATCH_FREEDOM


def relative_errors(
    latencies: dict[str, np.ndarray], arrivals: np.ndarray, tokens: np.ndarray, duration: float, requests: int
) -> dict[str, float]:
    """Estimates from one run, which cannot see what differs between runs.

    Requests that run together are slow together, so treating them as independent would promise too much.
    The run is also cut into batches, and the larger of the two errors stands.
    """
    if requests < FEWEST_REQUESTS:
        return {}
    rates = np.histogram(arrivals, BATCHES, range=(0, duration), weights=tokens)[0]
    errors = dict.fromkeys(THROUGHPUTS, _batch_error(rates) / rates.mean())
    for name, values in latencies.items():
        if len(values) < BATCHES or np.median(values) <= 0:
            continue
        batches = np.array_split(values, BATCHES)
        error = max(values.std() / math.sqrt(len(values)), _batch_error([batch.mean() for batch in batches]))
        errors[f"mean_{name}_ms"] = error / values.mean()
        for statistic, share in (("median", 0.5), ("p90", 0.9), ("p99", 0.99)):
            spread = math.sqrt(share * (1 - share) / len(values))
            if share + spread < 1:  # else there are too few requests to say anything of this tail
                low, middle, high = np.quantile(values, [share - spread, share, share + spread])
                error = max((high - low) / 2, _batch_error([np.quantile(batch, share) for batch in batches]))
                errors[f"{statistic}_{name}_ms"] = error / middle
    return {name: round(float(error), 6) for name, error in errors.items()}


def from_repeats(values: Sequence[float]) -> Estimate:
    mean = statistics.fmean(values)
    error = statistics.stdev(values) / math.sqrt(len(values)) / mean if mean else None
    return Estimate(mean, error, len(values) - 1)


def ratio_interval(before: Estimate, after: Estimate) -> tuple[float, float] | None:
    """Welch's interval for after / before, on a logarithmic scale."""
    if before.relative_error is None or after.relative_error is None:
        return None
    variances = (before.relative_error**2, after.relative_error**2)
    ratio, total = after.value / before.value, sum(variances)
    if total == 0:
        return ratio, ratio
    freedom = total**2 / (variances[0] ** 2 / before.freedom + variances[1] ** 2 / after.freedom)
    factor = math.exp(student_t(freedom) * math.sqrt(total))
    return ratio / factor, ratio * factor


def student_t(freedom: float) -> float:
    """The two-sided critical value. With t = sqrt(freedom) tan(x), x has the density cos(x)^(freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.append(0, np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)))
    return math.sqrt(freedom) * math.tan(np.interp(CONFIDENCE * mass[-1], mass, edges))


def _batch_error(values: Sequence[float] | np.ndarray) -> float:
    """From differences between neighbours, so that a trend which every run shares is not taken for noise."""
    return math.sqrt(np.mean(np.diff(values) ** 2) / 2 / len(values))
