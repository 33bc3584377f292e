"""Results made from invented records, for the tests that need no server."""

from array import array

import numpy as np

from moeserve_loadtest.results.files import encode
from moeserve_loadtest.results.metrics import analyse
from moeserve_loadtest.results.records import Record
from moeserve_loadtest.results.result import Run
from moeserve_loadtest.run.generator import Outcome
from moeserve_loadtest.settings import Reporting


def record(sent, times, tokens=None, **fields):
    tokens = tokens or len(times)
    return Record(
        sent, sent, sent, times[-1], array("d", times), input_tokens=100, output_tokens=tokens, **fields
    )


def analysed(records, reporting=None, **settings):
    run = Run(model_id="mock", backend="openai", dataset_name="random", num_prompts=len(records), **settings)
    duration = max(record.ended for record in records)
    analyse(run, Outcome(0.0, duration, sorted(records, key=lambda r: r.sent)), reporting or Reporting())
    return run


def closed_loop(seed, slowdown=1.0, concurrency=4, **settings):
    """A hundred requests of ten tokens, with noisy delays."""
    rng, records, free = np.random.default_rng(seed), [], [0.0] * concurrency
    for number in range(100):
        sent = free[number % concurrency]
        delays = slowdown * np.array([0.1] + [0.02] * 9) * rng.lognormal(0, 0.2, 10)
        records.append(record(sent, (sent + np.cumsum(delays)).tolist()))
        free[number % concurrency] = records[-1].ended
    return analysed(records, max_concurrency=concurrency, **settings)


def save(path, *runs):
    path.write_bytes(b"\n".join(map(encode, runs)))
    return path


def vllm_summary(concurrency=4, **changes):
    return {
        "date": "20260131-120000",
        "backend": "openai",
        "label": None,
        "model_id": "mock",
        "num_prompts": 100,
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": concurrency,
        "duration": 8.0,
        "completed": 100,
        "total_input_tokens": 10_100,
        "total_output_tokens": 1000,
        "request_goodput": None,
        "output_throughput": 125.0,
        "mean_ttft_ms": 100.0,
        "median_ttft_ms": 100.0,
        "std_ttft_ms": 20.0,
        "median_tpot_ms": 20.0,
        "server": "a user's metadata, under a name of ours",
    } | changes
