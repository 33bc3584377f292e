"""What a plain install gets. The test tools hold some libraries back, and so hide their new releases."""

import subprocess
import sys
import tomllib

import httpx
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import PYTHONPATH, ROOT, running_server


@pytest.mark.slow
def test_it_serves_on_the_newest_releases_that_it_allows(tmp_path):
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    small = [need for need in needs if not need.startswith(("torch", "triton"))]
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-compile", "-t", site, *small], check=True)
    model = write_checkpoint(tmp_path / "model").folder
    with running_server(model, env={"PYTHONPATH": f"{site}:{PYTHONPATH}"}) as server:
        request = {"prompt": "Hello", "max_tokens": 8, "regex": "yes|no"}
        reply = httpx.post(f"{server.url}/v1/completions", json=request, timeout=60)
    assert reply.json()["choices"][0]["text"] in ("yes", "no")
