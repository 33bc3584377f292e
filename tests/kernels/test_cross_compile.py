"""Every kernel compiles for every supported GPU, and fits its shared memory and registers."""

import json
import os
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CASES = sorted(path.stem for path in Path(__file__).with_name("compile_cases").glob("*.py"))
ROOT = Path(__file__).parents[2]
# Stack bytes a thread. Gluon kernels budget their registers by hand, and another Triton can undo that.
MOST_GLUON_SPILL = 256


def test_only_the_triton_that_compiles_here_can_be_installed():
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [need.specifier for need in needs if need.name == "triton"]
    major, minor = map(int, version("triton").split(".")[:2])
    nearby = [f"{major}.{minor - 1}.9", version("triton"), f"{major}.{minor + 1}.0", f"{major + 1}.0.0"]
    assert list(allowed.filter(nearby)) == [version("triton")]


@pytest.mark.parametrize("capability", [89, 90, 100, pytest.param(103, marks=pytest.mark.slow), 120])
def test_kernels_compile_and_fit(capability):
    run = subprocess.run(
        [sys.executable, "-m", "tests.support.cross_compile", str(capability), *CASES],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=ROOT,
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
    gluon = [kernel for kernel in kernels if kernel["gluon"]]
    assert gluon or capability != 90
    assert [kernel for kernel in gluon if kernel["spilled"] > MOST_GLUON_SPILL] == []
