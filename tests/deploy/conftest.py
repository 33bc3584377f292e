import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint  # it imports torch

    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=4096).folder
