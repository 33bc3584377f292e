import io
import json
import os
import shutil
import socket
import subprocess

import pytest

from moeserve.cli import main
from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(
        write_fake_model(tmp_path_factory.mktemp("model")), "--api-key", "k", fake=True
    ) as server:
        yield server


def test_a_conversation_keeps_its_history_until_it_is_cleared(server, capsys, monkeypatch):
    """The fake model's reply is a function of the whole prompt."""
    options = ["chat", "--url", server.url, "--api-key", "k", "--max-tokens", "12"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nHi\n/clear\nHi\n"))
    assert main(options) == main([*options, "--quick", "Hi"]) == 0
    first, second, cleared, quick = capsys.readouterr().out.split("\n")[:-1]
    assert first and first == cleared == quick != second


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_banner_has_a_working_curl_line_and_no_key(server):
    line = server.wait_for_log("curl .*")[0]
    reply = subprocess.run(["sh", "-c", line], env=os.environ | {"VLLM_API_KEY": "k"}, capture_output=True)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"]
    assert "Bearer k" not in server.log and "Only this machine can connect" in server.log


def test_a_refusal_and_a_missing_server_are_explained(server, capsys):
    assert main(["chat", "--url", server.url, "--api-key", "wrong", "-q", "Hi"]) == 1
    assert "HTTP 401" in capsys.readouterr().err
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert main(["chat", "--url", f"127.0.0.1:{silent.getsockname()[1]}"]) == 1
    assert "is `moeserve serve` running?" in capsys.readouterr().err
