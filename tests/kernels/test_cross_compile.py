"""Every kernel compiles for every supported GPU, and fits its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

CASES = sorted(path.stem for path in Path(__file__).with_name("compile_cases").glob("*.py"))


@pytest.mark.parametrize("capability", [89, 90, 100, 120])
def test_kernels_compile_and_fit(capability):
    run = subprocess.run(
        [sys.executable, "-m", "tests.support.cross_compile", str(capability), *CASES],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert {kernel["case"] for kernel in kernels} >= {
        c for c in CASES if capability == 90 or "hopper" not in c
    }
    # The assembler makes wgmma synchronous, with only a note, when it cannot follow the registers.
    assert [kernel for kernel in kernels if kernel["serialized"]] == []
    assert [kernel for kernel in kernels if kernel["shared"] > kernel["limit"]] == []
