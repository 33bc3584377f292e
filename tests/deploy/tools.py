"""Outside programs, which .ci/install-tools installs."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.server import ROOT, Server

DEPLOY = ROOT / "deploy"


def lacking(what):
    """Skips the test, except in CI, where a skip would hide that nothing was checked."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or lacking(name)


def run(name, *arguments, **options):
    """The program's output. It must succeed."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@contextmanager
def background(*command, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        server = Server(process, Path(log.name))
        try:
            yield server
        finally:
            process.kill()
            process.wait()
            print(server.log[-5000:])  # pytest shows it if the test failed


def free_ports(count):
    with ExitStack() as held:
        return [
            held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def status_of(server, client, path):
    """None while nothing listens."""
    assert server.process.poll() is None, server.log[-5000:]
    try:
        return client.get(path).status_code
    except httpx.TransportError:
        return None
