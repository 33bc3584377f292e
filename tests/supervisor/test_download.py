"""Start-up against a stand-in for the hub."""

import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.hub import mock_hub
from tests.support.server import running_server


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("hub"), format="fp8").folder
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_tensor_that_does_not_fit_is_refused_before_any_weights_are_fetched(files, tmp_path):
    config = json.loads(files["config.json"]) | {"moe_intermediate_size": 128}
    with mock_hub({"us/tiny": files | {"config.json": json.dumps(config).encode()}}, tmp_path) as hub:
        done = hub.python("-m", "moeserve", "serve", "us/tiny", "--port=0", "--grpc-port=0")
    (refusal,) = done.stderr.splitlines()
    assert done.returncode == 1 and "experts.0.gate_proj.weight" in refusal
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.slow
def test_a_sound_checkpoint_is_fetched_and_served(files, tmp_path):
    with mock_hub({"us/tiny": files}, tmp_path) as hub, running_server("us/tiny", env=hub.environment):
        assert "model.safetensors" in hub.downloaded
