"""A stand-in for the Hugging Face hub, on the loopback interface."""

import hashlib
import json
import math
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0ffee00" * 5
REFUSALS = {
    "absent/": (404, "RepoNotFound"),
    "gated": (403, "GatedRepo"),
    "branch": (404, "RevisionNotFound"),
}
ITEM_BYTES = {"I64": 8, "F32": 4, "I32": 4, "BF16": 2, "F16": 2}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, status, headers = unquote(self.path.partition("?")[0]), 200, {"X-Repo-Commit": COMMIT}
        name = next((name for name in self.server.repositories if f"/{name}/" in f"{path}/"), None)
        files = self.server.repositories.get(name, {})
        if refused := [refusal for word, refusal in REFUSALS.items() if word in f"{path}/"]:
            (status, headers["X-Error-Code"]), body = refused[0], b"{}"
        elif file := re.search("/resolve/[^/]+/(.*)", path):
            body = files[file[1]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
            elif self.command == "GET":
                self.server.downloaded.append(file[1])
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(d), "oid": _digest(d)} for n, d in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body), "ETag": f'"{_digest(body)}"'}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class HubServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, repositories, home):
        super().__init__(("127.0.0.1", 0), Hub)
        self.repositories, self.home, self.downloaded = repositories, home, []

    @property
    def environment(self):
        """This hub, and a cache of its own. The hub's client reads them when it is imported."""
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.home),
            "HF_HUB_CACHE": str(self.home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_TOKEN": "",
            "no_proxy": "*",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }

    def python(self, *arguments, **changes):
        command, environment = [sys.executable, *arguments], os.environ | self.environment | changes
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@contextmanager
def mock_hub(repositories, home):
    """`repositories` has, for each name, its files' contents."""
    with HubServer(repositories, home) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def headers_only(config, tensors, shards):
    """A repository whose weight files end after their headers. `tensors` maps names to (type, shape)."""
    names = list(tensors)
    index = {name: f"model-{i * shards // len(names):05}.safetensors" for i, name in enumerate(names)}
    headers, ends = {}, {}
    for name, (dtype, shape) in tensors.items():
        start = ends.get(index[name], 0)
        ends[index[name]] = stop = start + math.prod(shape) * ITEM_BYTES.get(dtype, 1)
        headers.setdefault(index[name], {})[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [start, stop],
        }
    files = {"config.json": config, "model.safetensors.index.json": {"weight_map": index}} | headers
    encoded = {file: json.dumps(content).encode() for file, content in files.items()}
    return {
        file: len(data).to_bytes(8, "little") * (file in headers) + data for file, data in encoded.items()
    }
