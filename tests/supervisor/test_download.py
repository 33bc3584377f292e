"""The supervisor runs in a subprocess, where the download is replaced by one that never ends."""

import json
import shutil
import subprocess
import sys

from tests.support.server import ROOT

ENDLESS_DOWNLOAD = """
import sys, time
from moeserve.checkpoint import hub
from moeserve.cli import main

def fetch_weights(name, revision, download_dir, progress):
    progress("Downloading", 1, 4)
    time.sleep(600)

hub.fetch_weights = fetch_weights
sys.exit(main())
"""


def test_an_unsupported_model_is_refused_during_its_download(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "unheard_of"}
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-c", ENDLESS_DOWNLOAD, "serve", folder, "--port=0", "--grpc-port=0"]
    done = subprocess.run(command, cwd=ROOT / "server", capture_output=True, text=True, timeout=300)
    progress, refusal = done.stderr.splitlines()
    assert done.returncode == 1 and progress.endswith("Downloading: 25%") and "unheard_of" in refusal
