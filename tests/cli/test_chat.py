import io
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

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


def test_a_script_learns_of_a_failed_turn_and_a_reply_cut_short(server, capsys, monkeypatch):
    lines = io.BytesIO(b"too long " * 20_000 + b"\nnot UTF-8: \xe9\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(lines, "utf-8"))
    assert main(["chat", "--url", server.url, "--api-key", "k", "--max-tokens", "2"]) == 1
    errors = capsys.readouterr().err
    assert "maximum context length" in errors and "reached --max-tokens" in errors


@contextmanager
def answering(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.wfile.write(b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n" + body)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{other.server_port}"
        other.shutdown()


@pytest.mark.parametrize(
    ("body", "flags", "complaint"),
    [
        (b"<html>", [], "check --url"),
        (b'{"data": []}', [], "check --url"),
        (b"[]", [], "check --url"),
        (b'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n', ["--model=m"], "before the reply was"),
        (b'data: {"error": {"message": "a\\u001b[2Jb"}}\n\n', ["--model=m"], "a[2Jb"),
    ],
)
def test_another_kind_of_server_or_a_broken_stream_is_explained(body, flags, complaint, capsys):
    with answering(body) as url:
        assert main(["chat", "--url", url, "-q", "Hi", *flags]) == 1
    assert complaint in capsys.readouterr().err
