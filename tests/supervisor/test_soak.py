import json
import os
import subprocess
import sys

import pytest

from tests.support.server import PYTHONPATH, ROOT

LEAKY_SERVER = """
import runpy, threading, time
def leak(kept=[]):
    while len(kept) < 120:
        kept.append(b"x" * 10**7)
        time.sleep(0.5)
threading.Thread(target=leak, daemon=True).start()
runpy.run_module("tests.support.fake_rank", run_name="__main__")
"""


def soak(options, command, runner):
    done = subprocess.run(
        [sys.executable, "benchmarks/soak.py", *options.split(), "--", sys.executable, *command],
        cwd=ROOT,
        env=os.environ | {"FAKE_RUNNER": json.dumps(runner), "PYTHONPATH": PYTHONPATH},
        stdout=subprocess.PIPE,
    )
    return done.returncode, json.loads(done.stdout)


def test_a_short_soak_at_twice_capacity(model):
    """The fake ranks check every cache row that they read, in a pool small enough to force preemption."""
    options = "--seconds 8 --streams 32 --input-len 200 --output-len 80 --pause 2 --header-seconds 3"
    server = f"-m tests.support.fake_rank {model} --load-format dummy -dp 2 -ep --api-server-count 2"
    limits = "--max-num-seqs 8 --num-gpu-blocks-override 50 --max-num-batched-tokens 64"
    runner = {"checks": True, "step_seconds": 0.004, "max_drafts": 1}
    status, report = soak(options, f"{server} {limits}".split(), runner)
    assert status == 0, report
    expected = {
        "hung up",
        "refused as bad",
        "finished (slow reader)",
        "finished (stream, gRPC)",
        "grammar: followed",
    }
    assert report["preemptions"] and expected <= {*report["outcomes"]}


@pytest.mark.slow
def test_the_soak_fails_on_a_leak(model):
    options = "--seconds 12 --streams 2 --pause 100 --header-seconds 1"
    command = ["-c", LEAKY_SERVER, str(model), "--load-format", "dummy"]
    status, report = soak(options, command, {"step_seconds": 0.004})
    assert status == 1
    assert [check for check, holds in report["checks"].items() if not holds] == ["memory is level"]
