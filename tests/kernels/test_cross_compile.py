"""Every kernel compiles for every supported GPU, and fits its shared memory and registers."""

import json
import os
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from moeserve_kernels.formats.latent_cache import FORMATS
from moeserve_kernels.ops.attention.indexer import IndexerSpec
from moeserve_kernels.ops.attention.indexer.fused import CudaIndexer
from moeserve_kernels.ops.gated_delta_net.cuda_delta import MOST_DRAFTS, CudaDeltaNet
from moeserve_kernels.ops.residual.gated_hc.cuda_gated_hc import CudaGatedHc
from moeserve_kernels.runtime.cuda.launch import CudaKernel
from tests.support.qwen import delta_spec, gated_spec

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


def test_the_largest_portable_cuda_kernels_fit_adas_shared_memory(target):
    """At the widest shapes that they accept, which no compiled case has."""
    ada = replace(target, capability=89)
    for kernel, spec in (
        (CudaDeltaNet, delta_spec(ada, 1, 4, 128, drafts=MOST_DRAFTS)),
        (CudaGatedHc, gated_spec(ada, 4096, 512)),
        (CudaIndexer, IndexerSpec(32, FORMATS["index-fp8"], 64, 1, 4096, 8192)),
    ):
        assert kernel.refusal(spec, ada) is None
        parts = [part for part in vars(kernel(spec, ada)).values() if isinstance(part, CudaKernel)]
        assert max(part.constants["SHARED_BYTES"] for part in parts) <= ada.shared_memory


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
