"""Downloads, from a stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moeserve.checkpoint.hub import fetch_metadata
from moeserve.errors import StartupError

COMMIT = "c0ffee00" * 5
FILES = {
    "config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
    "model.safetensors.index.json": b'{"weight_map": {"a": "part-1.safetensors"}}',
    "part-1.safetensors": bytes(300_000),
    "consolidated.safetensors": b"a second copy",
    "pytorch_model.bin": b"and a third",
}
CLIENT = """
import json, sys
from moeserve.checkpoint import config, hub
from moeserve.errors import StartupError

def listing(folder):
    return sorted(path.name for path in folder.iterdir())

def refusal(*arguments):
    try:
        hub.fetch_metadata(*arguments)
    except StartupError as error:
        return str(error)

reports = []
print(json.dumps({
    "small": listing(hub.fetch_metadata("us/tiny")),
    "all": listing(hub.fetch_weights("us/tiny", progress=lambda *report: reports.append(report))),
    "reports": reports,
    "refusals": [refusal("us/absent"), refusal("us/gated"), refusal("us/tiny", "absent-branch")],
    "torch": "torch" in sys.modules,
}))
"""
REFUSALS = {
    "us/absent": (404, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "branch": (404, "RevisionNotFound"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT}
        if refused := [refusal for word, refusal in REFUSALS.items() if word in path]:
            (status, headers["X-Error-Code"]), body = refused[0], b"{}"
        elif "/resolve/" in path:
            body = FILES[path.rpartition("/")[2]]
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in FILES.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "us/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "ETag": f'"{digest(body)}"'}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def run_client(home, port, **environment):
    ours = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()}
    inherited["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", CLIENT], env=inherited | ours | environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def test_downloads(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first = run_client(tmp_path, server.server_port)
        offline = run_client(tmp_path, server.server_port, HF_HUB_OFFLINE="1")
        server.shutdown()
    assert first["small"] == ["chat_template.jinja", "config.json", "model.safetensors.index.json"]
    assert first["all"] == offline["all"] == [*first["small"], "part-1.safetensors"]
    assert first["reports"][-1] == ["Downloading", 300_000, 300_000]
    for message, cause in zip(first["refusals"], ("neither a folder", "gated:", "no revision"), strict=True):
        assert cause in message
    assert "not in the download cache" in offline["refusals"][0]
    assert not first["torch"]


def test_paths_that_are_no_checkpoint_folder(tmp_path):
    assert fetch_metadata(str(tmp_path)) == tmp_path
    (tmp_path / "model.gguf").touch()
    with pytest.raises(StartupError, match="is a file"):
        fetch_metadata(str(tmp_path / "model.gguf"))
    with pytest.raises(StartupError, match="neither a folder"):
        fetch_metadata(str(tmp_path / "absent"))
