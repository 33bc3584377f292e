import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.runners import runner_for


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def runner(checkpoint):
    return runner_for(checkpoint.folder)
