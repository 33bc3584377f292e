"""The CPU trial's rendered containers as bare processes, with the test in the kubelet's place."""

import re
import signal
import subprocess
from itertools import islice

import httpx
import pytest

from tests.deploy.chart import NAME, as_process, container_of, pod_templates, render
from tests.deploy.tools import background, free_ports, status_of
from tests.support.server import PATIENCE_SECONDS, wait_until

KEY = "a key: with 'marks'"


def probe_statuses(server, container):
    """Of the start-up, liveness and readiness probes."""
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    targets = [container[f"{name}Probe"]["httpGet"] for name in ("startup", "liveness", "readiness")]
    with httpx.Client(timeout=60, verify=False, trust_env=False) as client:
        urls = [f"http://127.0.0.1:{ports[target['port']]}{target['path']}" for target in targets]
        return [status_of(server, client, url) for url in urls]


def run_load_test(objects):
    command, environment = as_process(objects, "load-test")
    command = [word.replace(f"//{NAME}:", "//127.0.0.1:") for word in command]
    del environment["HF_HOME"]  # a path in the pod
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def live_one_life(values):
    http, grpc = free_ports(2)
    additions = {
        "ports": {"http": http, "grpc": grpc},
        "secrets": {"apiKey": {"value": KEY}},
        "loadTest": {"enabled": True},
        "resources": {"requests": {"cpu": "1"}},  # no cores are set aside here, and threads without one spin
    }
    objects = render("cpu-trial", values | additions)
    container, url = container_of(objects, "server"), f"http://127.0.0.1:{http}/v1/completions"
    command, environment = as_process(objects, "server")

    with background(*command, env=environment) as server:
        wait_until(lambda: None not in probe_statuses(server, container), PATIENCE_SECONDS)
        assert probe_statuses(server, container) == [503, 200, 503], "it listens while it loads"
        load_test = run_load_test(objects)  # it waits for the server by itself
        assert load_test.returncode == 0, load_test.stderr
        assert re.search(r"Successful requests: +8\b", load_test.stdout), load_test.stdout
        assert probe_statuses(server, container) == [200, 200, 200]

        body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": True, "logprobs": 0}
        assert httpx.post(url, json=body).status_code == 401
        with httpx.stream(
            "POST", url, json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=60
        ) as reply:
            chunks = (line for line in reply.iter_lines() if line.startswith("data:"))
            next(chunks)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: probe_statuses(server, container) == [200, 200, 503])
            assert sum('"choices"' in chunk for chunk in islice(chunks, 10)) == 10
        grace = pod_templates(objects)["server"]["spec"]["terminationGracePeriodSeconds"]
        assert server.wait_for_exit(grace) == 0


def test_with_a_tiny_model(tiny_model):
    live_one_life({"model": str(tiny_model)})


@pytest.mark.slow
@pytest.mark.real_model
def test_with_its_own_model():
    live_one_life({})
