"""Real processes, with fake runners in the ranks."""

import json
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.fake_traffic import open_streams
from tests.support.server import has_ended, running_server, wait_until

SLOW = {"step_seconds": 0.02}
ENDLESS = 4000


def assert_all_end(children):
    wait_until(lambda: all(map(has_ended, children.values())), 20)


def test_sigterm_to_every_process_under_load_loses_nothing(model):
    with running_server(model, "-dp", 2, "-ep", "--log-format", "json", fake=SLOW) as server:
        children = server.children()
        with open_streams(server.url, 6, 200) as endings:
            for process in (server.process, *children.values()):
                process.send_signal(signal.SIGTERM)
            wait_until(lambda: httpx.get(f"{server.url}/ready").status_code == 503)
            assert httpx.post(f"{server.url}/v1/completions", json={"prompt": "a"}).status_code == 503
        assert endings == [("length", 200)] * 6
        assert server.wait_for_exit() == 0
        assert_all_end(children)
        assert {json.loads(line)["level"] for line in server.log.splitlines()} == {"info"}


def test_a_stream_that_outlasts_the_drain_gets_an_error(model):
    with running_server(model, "--shutdown-timeout", 0.5, fake=SLOW) as server:
        with open_streams(server.url, 2, ENDLESS) as endings:
            server.process.send_signal(signal.SIGINT)
        assert [ending.kind for ending in endings] == ["error"] * 2
        assert server.wait_for_exit() == 0


@pytest.mark.parametrize(
    ("layout", "victim", "fault", "words"),
    [
        ("-dp 2 -ep", "rank 1", signal.SIGKILL, "Rank 1 was killed"),
        ("-dp 2 -ep", "rank 1", signal.SIGSTOP, "Rank 1 made no progress for 4 s"),
        ("-dp 1", "API process 0", signal.SIGSTOP, "API process 0 made no progress"),
        pytest.param("-tp 2", "rank 1", signal.SIGSTOP, "Rank 1 made no progress", marks=pytest.mark.slow),
        pytest.param(
            "-dp 1", "API process 0", signal.SIGKILL, "API process 0 was killed", marks=pytest.mark.slow
        ),
    ],
)
def test_a_dead_or_frozen_process_ends_the_server_with_errors_not_hangs(model, layout, victim, fault, words):
    with running_server(model, *layout.split(), "--watchdog-timeout", 4, fake=SLOW) as server:
        children = server.children()
        with open_streams(server.url, 4, ENDLESS) as endings:
            children[victim].send_signal(fault)
        assert {ending.kind for ending in endings} == {"error" if "rank" in victim else "broken"}
        assert server.wait_for_exit() == 1 and f"ERROR supervisor: {words}" in server.log
        assert_all_end(children)


def test_no_process_outlives_a_killed_supervisor_not_even_a_stopped_one(model):
    with running_server(model, fake=SLOW) as server:
        children = server.children()
        with open_streams(server.url, 2, ENDLESS) as endings:
            children["rank 0"].suspend()
            server.process.kill()
        assert {ending.kind for ending in endings} == {"broken"}
        assert_all_end(children)


@pytest.mark.slow
def test_requests_are_served_while_the_supervisor_is_frozen_and_nobody_is_blamed_after(model):
    with running_server(model, "--watchdog-timeout", 3, fake=SLOW) as server:
        server.process.send_signal(signal.SIGSTOP)
        with open_streams(server.url, 1, 250) as during:
            pass
        server.process.send_signal(signal.SIGCONT)
        with open_streams(server.url, 1, 50) as after:
            pass
        assert during + after == [("length", 250), ("length", 50)] and server.process.poll() is None


def test_it_listens_while_it_loads_and_can_be_stopped_then(model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running_server(model, "--port", port, fake=True, wait=False) as server:
        wait_until(lambda: server.children().get("rank 0")).suspend()
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=8)
        ) as client:
            assert [client.get(path).status_code for path in ("/live", "/ready")] == [200, 503]
        children = server.children()
        server.process.terminate()
        assert server.wait_for_exit() == 0
        assert_all_end(children)


def test_a_rank_that_never_starts_is_named(model):
    with running_server(model, "-dp", 2, "--startup-timeout", 3, fake=True, wait=False) as server:
        wait_until(lambda: server.children().get("rank 1")).suspend()
        assert server.wait_for_exit() == 1 and "Rank 1 did not start within 3 s" in server.log


def test_a_startup_error_in_several_children_is_one_sentence(model):
    with running_server(model, "-dp", 2, fake={"num_pages": 1, "page_size": 1}, wait=False) as server:
        assert server.wait_for_exit() == 1
        assert server.log.count("The cache is too small") == 1 and "Traceback" not in server.log


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_a_port_in_use_is_refused_before_anything_starts(model, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        with running_server(model, flag, taken.getsockname()[1], fake=True, wait=False) as server:
            assert server.wait_for_exit() == 1
            [line] = server.log.splitlines()
        assert "already in use" in line and flag in line


def test_the_supervisor_does_not_import_torch():
    check = "import sys, moeserve.cli.serve, moeserve.ipc.child; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
