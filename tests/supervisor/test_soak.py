import json
import os
import subprocess
import sys

from tests.support.server import PYTHONPATH, ROOT


def test_a_short_soak_at_twice_capacity(model):
    """The fake ranks check every cache row that they read, in a pool small enough to force preemption."""
    soak = "benchmarks/soak.py --seconds 8 --streams 32 --input-len 200 --output-len 80"
    soak += " --pause 2 --header-seconds 3"
    server = f"-m tests.support.fake_rank {model} --load-format dummy -dp 2 -ep --api-server-count 2"
    limits = "--max-num-seqs 8 --num-gpu-blocks-override 50 --max-num-batched-tokens 64"
    runner = {"checks": True, "step_seconds": 0.004, "max_drafts": 1}
    done = subprocess.run(
        [sys.executable, *soak.split(), "--", sys.executable, *server.split(), *limits.split()],
        cwd=ROOT,
        env=os.environ | {"FAKE_RUNNER": json.dumps(runner), "PYTHONPATH": PYTHONPATH},
        stdout=subprocess.PIPE,
    )
    report = json.loads(done.stdout)
    assert done.returncode == 0, report
    expected = {
        "hung up",
        "refused as bad",
        "finished (slow reader)",
        "finished (stream, gRPC)",
        "grammar: followed",
    }
    assert report["preemptions"] and expected <= {*report["outcomes"]}
