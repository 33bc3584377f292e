import pytest

from tests.support.fake_rank import write_fake_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_fake_model(tmp_path_factory.mktemp("model"))
