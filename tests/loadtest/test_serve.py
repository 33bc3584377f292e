"""`bench serve` against servers whose timing and faults are scripted."""

import socket
import subprocess
import sys

import pytest

from tests.loadtest.mock_server import MockServer, Script
from tests.loadtest.timing import retried

SMALL = "--num-prompts 4 --random-input-len 20 --random-output-len 6"


@pytest.mark.parametrize(
    ("backend", "reasoning_field"),
    [("openai", "reasoning"), ("openai-chat", "reasoning"), ("openai-chat", "reasoning_content")],
)
@retried
def test_every_figure_is_what_the_script_implies(bench, backend, reasoning_field):
    # Five chunks of two tokens, at 0.3, 0.5, 0.7, 0.9 and 1.1 s, after a role-only chunk at once.
    script = Script(0.3, 0.2, 2, reasoning_chunks=2, reasoning_field=reasoning_field, cached_tokens=8)
    flags = f"--backend {backend} --num-prompts 3 --random-input-len 50 --random-output-len 10"
    with MockServer(script) as server:
        outcome = bench(server.url, flags, "--goodput", "ttft:450", "tpot:120")
    result = outcome.result
    exact = {
        "completed": 3,
        "failed": 0,
        "total_input_tokens": 150,
        "total_output_tokens": 30,
        "total_cached_tokens": 24,
        "tokens_per_chunk": 2,
        "max_concurrent_requests": 3,
        "objective_attainment": 1,
    }
    assert {key: result[key] for key in exact} == exact
    timed = {"duration": 1.1, "request_throughput": 3 / 1.1, "request_goodput": 3 / 1.1}
    timed |= {"max_output_tokens_per_s": 30 / 1.1}
    timed |= {"output_throughput": 30 / 1.1, "total_token_throughput": 180 / 1.1}
    for statistic in ("mean", "median", "p99"):
        for name, ms in {"ttft": 300, "tpot": 800 / 9, "itl": 200, "e2el": 1100}.items():
            timed[f"{statistic}_{name}_ms"] = ms
    assert {key: result[key] for key in timed} == pytest.approx(timed, rel=0.1)
    assert "============ Serving Benchmark Result ============" in outcome.out
    assert f"{'Median TPOT (ms):':<40} {result['median_tpot_ms']:.2f}" in outcome.out


@retried
def test_waiting_for_a_slot_counts_from_the_scheduled_arrival_only(bench):
    flags = "--num-prompts 3 --request-rate 100 --burstiness inf --max-concurrency 1 --output-len 2"
    with MockServer(Script(first=0.3)) as server:
        outcome = bench(server.url, flags, "--goodput", "ttft:450")
    result = outcome.result
    assert server.most_open == result["max_concurrent_requests"] == 1
    assert result["p99_ttft_ms"] == pytest.approx(300, rel=0.15)
    assert result["median_scheduled_ttft_ms"] == pytest.approx(590, rel=0.15)
    assert result["queue_times"] == pytest.approx([0, 0.29, 0.58], abs=0.1)
    assert result["p99_send_lag_ms"] < 100
    assert result["request_goodput"] == result["request_throughput"]
    assert result["objective_attainment"] == pytest.approx(1 / 3)
    assert "Median scheduled TTFT" in outcome.out


def test_failures_are_counted_by_cause_and_left_out_of_the_figures(bench):
    faults = [None, "error", "flat_error", "drop", "no_finish", "short", "garbage", "overloaded", None]
    with MockServer(lambda number: Script(fault=faults[number])) as server:
        outcome = bench(server.url, "--num-prompts 9 --input-len 20 --output-len 6 --backend openai-chat")
    result = outcome.result
    assert {failure["cause"]: failure["count"] for failure in result["failures"]} == {
        "error in stream": 2,
        "cut off": 2,
        "ended short": 1,
        "malformed stream": 1,
        "HTTP 503": 1,
    }
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (2, 7, 12)
    assert "2 × error in stream: The engine died." in outcome.err
    assert "1 × HTTP 503: The queue is full." in outcome.err


def test_a_run_in_which_everything_times_out_exits_with_an_error(bench):
    with MockServer(Script(fault="hang")) as server:
        outcome = bench(server.url, SMALL, "--request-timeout", 1)
    assert outcome.status == 1
    assert [(f["cause"], f["count"]) for f in outcome.result["failures"]] == [("timeout", 4)]


def test_an_early_stop_is_no_failure_without_ignore_eos(bench):
    with MockServer(Script(fault="short")) as server:
        result = bench(server.url, SMALL, "--no-ignore-eos").result
    assert (result["completed"], result["total_output_tokens"]) == (4, 20)
    assert "ignore_eos" not in server.requests[0].body


def test_events_may_be_split_anywhere_and_end_in_crlf(bench):
    with MockServer(Script(line_end=b"\r\n", split_writes=True)) as server:
        result = bench(server.url, SMALL, "--save-detailed").result
    assert result["generated_texts"] == [" é" * 6] * 4
    assert [len(gaps) for gaps in result["itls"]] == [5] * 4


def test_tokens_are_counted_when_the_server_reports_no_usage(bench):
    with MockServer(Script(tokens_per_chunk=3, usage=False)) as server:
        outcome = bench(server.url, SMALL)
    assert (outcome.result["total_input_tokens"], outcome.result["total_output_tokens"]) == (80, 24)
    assert "reported no usage" in outcome.err


def test_the_result_has_vllms_keys_and_no_secret(bench, tmp_path):
    keys = """date backend endpoint_type label model_id tokenizer_id num_prompts request_rate burstiness
        max_concurrency duration completed failed total_input_tokens total_output_tokens request_throughput
        request_goodput output_throughput total_token_throughput max_output_tokens_per_s latencies queue_times
        max_concurrent_requests std_ttft_ms p99.9_itl_ms input_lens output_lens start_times ttfts itls
        generated_texts errors"""
    flags = "--save_detailed --metric-percentiles 50,99.9 --metadata gpu=H200 completed=9 --api-key s3cret"
    with MockServer(key="s3cret") as server:
        result = bench(server.url, f"{SMALL} {flags}").result
    assert set(keys.split()) <= result.keys()
    assert (result["format_version"], result["request_rate"]) == (1, "inf")
    assert (result["gpu"], result["completed"]) == ("H200", 4)
    assert "s3cret" not in (tmp_path / "result.json").read_text()


def test_sampling_flags_and_headers_reach_the_server(bench):
    with MockServer() as server:
        bench(server.url, f"{SMALL} --temperature 0 --header X-Team=a=b", "--extra-body", '{"priority": 3}')
    seen = server.requests[0]
    assert (seen.body["temperature"], seen.body["priority"], seen.body["ignore_eos"]) == (0, 3, True)
    assert "top_p" not in seen.body
    assert seen.headers["x-team"] == "a=b"


@pytest.mark.parametrize(
    ("suffix", "field"), [("/", "prompt"), ("/v1", "prompt"), ("/v1/chat/completions", "messages")]
)
def test_the_url_may_be_written_in_the_usual_ways(bench, suffix, field):
    with MockServer() as server:
        assert bench(server.url.removeprefix("http://") + suffix, SMALL).result["completed"] == 4
    assert field in server.requests[0].body


def test_a_url_alone_finds_the_model_and_fits_its_context(bench):
    with MockServer(Script(first=0.05), max_model_len=256) as server:
        result = bench(server.url, "--duration 0.3").result
    assert (result["model_id"], result["max_concurrency"], result["failed"]) == ("mock", 8, 0)
    assert result["total_input_tokens"] + result["total_output_tokens"] == 256 * result["completed"] > 0


def test_the_servers_metrics_give_its_queue_cache_and_draft_acceptance(bench):
    with MockServer(Script(first=0.5), metrics=True, slots=2) as server:
        outcome = bench(server.url, SMALL)
    result = outcome.result
    assert (max(result["server"]["running"]), max(result["server"]["waiting"])) == (2, 2)
    assert set(result["server"]["cache"]) == {0.5}
    assert result["spec_decode_per_position_acceptance_rates"] == [0.8, 0.5, 0.2]
    assert (result["spec_decode_acceptance_rate"], result["spec_decode_acceptance_length"]) == (50, 2.5)
    assert f"{'  Position 1:':<40} 50.00" in outcome.out


def test_a_server_that_is_loading_is_waited_for_if_asked(bench):
    with MockServer(loading=2) as server:
        assert "is not ready (HTTP 503)" in bench(server.url, SMALL).err
        assert bench(server.url, SMALL, "--ready-check-timeout-sec", 60).result["completed"] == 4


def test_an_unreachable_server_gives_one_sentence(bench):
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_but_not_listening.getsockname()[1]}"
        http, grpc = bench(f"http://{address}"), bench(f"grpc://{address}")
    assert http.err == f"Error: Cannot reach a server at http://{address}: the connection was refused.\n"
    assert grpc.err.startswith(f"Error: Cannot reach a gRPC server at {address}: ")
    assert (http.status, grpc.status, grpc.err.count("\n")) == (1, 1, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--api-key wrong", "refused the API key (HTTP 401)"),
        ("--model other", "refused a trial request (HTTP 404): No such model."),
        ("--input-len 5k", "5,128 tokens do not fit the server's context of 4,096"),
        ("--tokenizer missing", "Cannot load a tokenizer.json from 'missing'"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-path missing.csv", "Cannot read missing.csv"),
        ("--ramp-up-strategy linear", "needs both"),
        ("--result-dir /dev/null/results", "Cannot write"),
        ("--num-prompts 0", "must be at least 1"),
        ("--request-rate nan", "not a number above 0"),
        ("--goodput itl:5", "is not ttft:MS"),
        ("--random-range-ratio 1", "0 gives fixed lengths"),
    ],
)
def test_a_mistake_is_named_before_any_load_is_sent(bench, flags, message):
    with MockServer(key="right") as server:
        outcome = bench(server.url, f"--api-key right {flags}")
    assert outcome.status != 0
    assert message in outcome.err.splitlines()[-1]
    assert not server.requests


def test_the_load_tester_imports_no_torch():
    modules = "moeserve_loadtest.cli.main, moeserve_loadtest.clients.grpc"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
