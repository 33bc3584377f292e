"""The definitions, on records whose times are exact."""

from array import array

import pytest

from moeserve_loadtest.clients.base import Stream
from moeserve_loadtest.clients.saturation import Saturation
from moeserve_loadtest.results.records import Request
from moeserve_loadtest.results.warnings import CLIENT_BOUND, find_warnings
from moeserve_loadtest.settings import Dataset, Reporting
from tests.loadtest.recorded import analysed, closed_loop, record


def test_statistics_are_over_requests_but_gaps_are_pooled():
    records = [
        record(0, [0.25, 0.5, 1.0], tokens=7),
        record(1, [1.5, 2.5]),
        record(1, [2.0]),
        record(0.5, [0.6, 4.0], failure="cut off"),
    ]
    figures = analysed(records, Reporting(goodput={"ttft": 500, "tpot": 125})).figures
    expected = {
        "mean_ttft_ms": 1750 / 3,
        "median_ttft_ms": 500,
        "p99_ttft_ms": 990,
        "mean_tpot_ms": 562.5,  # the one-token reply has none
        "std_tpot_ms": 437.5,
        "mean_itl_ms": 1750 / 3,
        "p90_e2el_ms": 1400,
        "output_throughput": 10 / 4,
        "total_token_throughput": 310 / 4,
        "request_goodput": 1 / 4,  # a figure equal to its limit passes
        "max_concurrent_requests": 3,  # one that ends as another starts does not overlap it
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_the_peak_uses_the_servers_count_for_each_chunk_when_it_gives_one():
    run = analysed([record(0, [0.5, 1.5, 2.5], tokens=9, totals=array("d", [1, 8, 9]))])
    assert run.figures["max_output_tokens_per_s"] == 7


@pytest.mark.parametrize("seconds", [0.2, 1.0, 1.5, 2.01, 7.3])
def test_the_peak_is_never_under_the_mean(seconds):
    figures = analysed([record(0, [seconds * n / 1000 for n in range(1, 1001)])]).figures
    assert figures["output_throughput"] <= figures["max_output_tokens_per_s"] < 1000 / seconds + 2


@pytest.mark.parametrize(
    ("asked", "counted", "warns"), [(64, 64.9, 0), (8, 9, 0), (1000, 985, 0), (64, 70, 1)]
)
def test_only_a_length_that_is_well_off_is_called_out(asked, counted, warns):
    run = closed_loop(seed=0, input_len=asked)
    run.figures["total_input_tokens"] = counted * run.figures["completed"]
    assert len(list(find_warnings(run, [], [Saturation()], Dataset(), overhead=0))) == warns


def test_the_timeline_adds_up_to_the_totals():
    run = closed_loop(seed=0)
    timeline = run.timeline
    assert sum(timeline.output_tokens_per_s) * timeline.step == pytest.approx(1000, rel=1e-4)
    assert timeline.open_requests[:-2] == pytest.approx([4] * (len(timeline.open_requests) - 2))


@pytest.mark.parametrize(
    ("texts", "tokens", "kept"),
    [
        (["", "a", "b"], 2, [1, 2]),  # an opening chunk with no token
        (["a", "b", ""], 2, [0, 1]),  # a chunk for the finish reason alone
        (["", "a", "b"], 3, [0, 1, 2]),  # half a character is still a token
        (["a", "", "b", ""], 3, [0, 1, 2]),
        (["", "", ""], 6, [0, 1, 2]),  # a model that writes only special tokens
    ],
)
def test_an_empty_chunk_counts_only_if_it_held_a_token(texts, tokens, kept):
    stream = Stream(Request([], tokens))
    for moment, text in enumerate(texts):
        stream.chunk(moment, text, None)
    stream.usage(1, tokens, None)
    assert list(stream.close().times) == kept


@pytest.mark.parametrize(
    ("saturation", "lag_ms", "sign"),
    [
        (Saturation(0.5, 0.002), 5, None),
        (Saturation(0.97, 0.002), 5, "used 97% of a core"),
        (Saturation(0.5, 0.08), 5, "read streams up to 80 ms late"),
        (Saturation(0.5, 0.002), 400, "sent requests up to 400 ms late"),
    ],
)
def test_a_strained_client_is_called_out(saturation, lag_ms, sign):
    run = closed_loop(seed=0, input_len=100)
    run.figures["p99_send_lag_ms"] = lag_ms
    found = list(find_warnings(run, [], [Saturation(), saturation], Dataset(), overhead=0))
    assert [CLIENT_BOUND in line and sign in line for line in found] == ([True] if sign else [])
