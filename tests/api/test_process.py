"""Real API processes, over a fake rank."""

import re
import subprocess
import sys

import httpx
import psutil

from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server


def test_two_processes_share_the_port_and_one_set_of_metrics(tmp_path):
    with running_server(write_fake_model(tmp_path), "--api-server-count", 2, fake=True) as server:
        clients = [httpx.Client(base_url=server.url, timeout=60, verify=False) for _ in range(32)]
        for client in clients:
            request = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}
            assert client.post("/v1/completions", json=request).json()["usage"]["completion_tokens"] == 5
        for name in ("API process 0", "API process 1"):
            connections = server.children()[name].net_connections("tcp")
            assert any(connection.status == psutil.CONN_ESTABLISHED for connection in connections)
        for client in clients:
            totals = re.findall(r"(?m)^vllm:generation_tokens_total\S* (.*)", client.get("/metrics").text)
            assert totals == ["160.0"]
            client.close()


def test_it_does_not_import_torch():
    code = "import sys, moeserve.api.process; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
