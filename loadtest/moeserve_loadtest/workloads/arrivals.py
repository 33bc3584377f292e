"""When requests arrive, in seconds from the start of a run."""

import math

import numpy as np

from moeserve_loadtest.settings import Load, Ramp


def arrival_times(load: Load, count: int, seed: int) -> list[float]:
    """Gaps are gamma-distributed: a burstiness of 1 is Poisson, less is burstier, and infinity is even."""
    rates = _ramp_rates(load.ramp, count) if load.ramp else np.full(count, load.request_rate)
    gaps = 1 / rates
    if math.isfinite(load.burstiness):
        draws = np.random.default_rng(seed).gamma(load.burstiness, 1 / load.burstiness, count)
        drawn = gaps * draws
        # Rescaled, so that a short run has the rate that was asked for and not a sample of it.
        gaps = drawn * gaps.sum() / drawn.sum() if drawn.sum() > 0 else gaps
    return list(np.cumsum(gaps).tolist())


def expected_count(load: Load) -> int | None:
    """The number of arrivals in the load's duration, if they come at a rate."""
    rate = 1 / np.mean(1 / _ramp_rates(load.ramp, 1000)) if load.ramp else load.request_rate
    return max(1, int(rate * load.duration + 1e-6)) if load.duration and math.isfinite(rate) else None


def _ramp_rates(ramp: Ramp, count: int) -> np.ndarray:
    if ramp.strategy == "linear":
        return np.linspace(ramp.start_rps, ramp.end_rps, count)
    return np.geomspace(ramp.start_rps, ramp.end_rps, count)
