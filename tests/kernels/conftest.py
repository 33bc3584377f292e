import pytest
import torch

from moeserve_kernels.core.target import Target
from tests.support import interpreter


@pytest.fixture(scope="session")
def target(device):
    """The GPU, or a small pretend Hopper whose kernels run in Triton's interpreter."""
    if device == "cuda":
        return Target.detect(device)
    interpreter.mend()
    return Target(torch.device("cpu"), capability=90, num_sms=4)
