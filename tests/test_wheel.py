"""The wheel holds all that the server needs, and serves from outside the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx

from tests.support.checkpoints import write_checkpoint
from tests.support.server import running_server

ROOT = Path(__file__).parents[1]


def test_the_wheel_serves(tmp_path, monkeypatch):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    for folder in ("server", "kernels", "loadtest"):
        sources = (path for path in (ROOT / folder).rglob("*") if path.is_file() and path.suffix != ".pyc")
        assert [path for path in sources if not (site / path.relative_to(ROOT / folder)).exists()] == []

    model = write_checkpoint(tmp_path / "model", format="fp8").folder
    monkeypatch.chdir(tmp_path)
    installed = {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import moeserve; print(moeserve.__file__)"]
    assert subprocess.check_output(where, env=os.environ | installed, text=True).startswith(str(site))
    with running_server(str(model), env=installed) as server:
        request = {"model": str(model), "prompt": "Hello", "max_tokens": 3, "ignore_eos": True}
        reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60)
    assert reply.json()["usage"]["completion_tokens"] == 3
