import json
import signal
import subprocess
import sys
import time
from argparse import ArgumentTypeError
from types import SimpleNamespace

import pytest

from moeserve_loadtest.cli import values
from moeserve_loadtest.run import sweep
from moeserve_loadtest.settings import Load, Reporting
from moeserve_loadtest.workloads.arrivals import arrival_times, expected_count
from tests.loadtest.mock_server import MockServer, Script
from tests.loadtest.recorded import analysed, record


def test_a_grid_runs_every_combination_that_fits(bench):
    flags = "--max-concurrency 1,3 --random-input-len 50 1,000 32k --random-output-len 2"
    with MockServer() as server:
        outcome = bench(server.url, flags, command="sweep")
    found = [(run["input_len"], run["max_concurrency"], run["total_input_tokens"]) for run in outcome.runs]
    assert found == [(50, 1, 500), (50, 3, 600), (1000, 1, 10_000), (1000, 3, 12_000)]
    assert "Skipped: Requests of up to 32,002 tokens" in outcome.err
    assert outcome.out.count("1,000 in, 2 out") == 2


def test_a_list_of_lengths_is_never_guessed_at():
    parse = values.lengths(values.count)
    assert parse("1,000,5,000,32K") == [1000, 5000, 32768]
    with pytest.raises(ArgumentTypeError, match="write 8192, or 8 192"):
        parse("8,192")


def queueing_server(capacity, limits):
    """Stands in for a bench on a server that takes requests one at a time."""

    async def measure(load, _title):
        records, free = [], 0.0
        for due in arrival_times(load, load.num_prompts or expected_count(load), seed=0):
            free = max(free, due) + 1 / capacity
            records.append(record(due, [free, free + 0.01]))
        return analysed(records, Reporting(goodput=limits), request_rate=load.request_rate)

    return SimpleNamespace(measure=measure)


@pytest.mark.parametrize("start", [1, 100])
@pytest.mark.parametrize(
    "limits", [{"ttft": 100}, {"tpot": 50}], ids=["bounds the queue", "ignores the queue"]
)
async def test_the_search_finds_a_servers_capacity(start, limits):
    load = Load(request_rate=start, duration=30, burstiness=float("inf"))
    runs = [run async for run in sweep.search(queueing_server(13, limits), load, attainment=0.99)]
    best = max(run.request_rate for run in runs if run.meets_objective)
    assert best == pytest.approx(13, rel=0.055)
    assert f"meets the objective: {best:.4g} req/s" in sweep.verdicts(runs)[0]


def test_a_search_that_no_rate_satisfies_says_so(bench):
    flags = "--find-max-rate --goodput ttft:1 --request-rate 400 --num-prompts 2 --input-len 9 --output-len 2"
    with MockServer(Script(first=0.01)) as server:
        outcome = bench(server.url, flags, command="sweep")
    assert outcome.status == 1
    assert "No rate met the objective, down to 12.5 req/s" in outcome.out


@pytest.mark.parametrize("processes", [1, 2])
def test_ctrl_c_keeps_finished_runs_and_finished_requests(tmp_path, processes):
    path = tmp_path / "sweep.json"
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from moeserve_loadtest.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    flags = f"--max-concurrency 2 1 4 --num-prompts 4 --input-len 9 --output-len 4 --processes {processes}"
    with MockServer(lambda number: Script(fault="hang" if number == 6 else None)) as server:
        command = [sys.executable, "-c", code, "sweep", "--base-url", server.url, "--result-filename", path]
        with subprocess.Popen(
            [*command, *flags.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as child:
            while len(server.requests) < 7 and child.poll() is None:
                time.sleep(0.02)
            child.send_signal(signal.SIGINT)
            out, err = child.communicate(timeout=60)
    runs = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(run["completed"], run["interrupted"]) for run in runs] == [(4, False), (2, True)]
    assert child.returncode == 130
    assert "concurrency 2" in out
    assert "Traceback" not in err
