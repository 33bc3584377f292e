import shutil

import pytest
import torch

from moeserve_kernels.core.target import Target
from moeserve_kernels.runtime.cuda import launch
from tests.support import interpreter
from tests.support.cuda_emulator import EmulatedKernel


@pytest.fixture(scope="session")
def target(device):
    """The GPU, or a small pretend Hopper whose kernels run in Triton's interpreter."""
    if device == "cuda":
        return Target.detect(device)
    interpreter.mend()
    return Target(torch.device("cpu"), capability=90, num_sms=4)


@pytest.fixture
def hopper(target, cuda_kernels):
    if target.capability != 90:
        pytest.skip("needs Hopper")


@pytest.fixture
def cuda_kernels(target, monkeypatch):
    """They run in the emulator where there is no GPU."""
    if target.device.type == "cpu":
        if not shutil.which("g++"):
            pytest.skip("the emulation needs g++")
        monkeypatch.setattr(launch, "LoadedKernel", EmulatedKernel)
