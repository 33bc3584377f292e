"""The whole server, with a fake model, measured over every backend."""

import pytest

from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_fake_model(tmp_path_factory.mktemp("model"))
    with running_server(model, "--host=127.0.0.1", "--api-key=k", fake={"step_seconds": 0.01}) as server:
        yield server


@pytest.mark.parametrize("backend", ["openai", "openai-chat", "grpc", "grpc-chat"])
def test_every_backend_completes_and_sees_the_prefix_cache(bench, server, backend):
    url = f"grpc://{server.grpc_address}" if "grpc" in backend else server.url
    flags = f"--backend {backend} --api-key k --metrics-url {server.url}/metrics --num-prompts 4"
    result = bench(
        url, f"{flags} --max-concurrency 2 --input-len 40 --random-prefix-len 40 --output-len 8"
    ).result
    assert (result["completed"], result["total_output_tokens"]) == (4, 32)
    assert 0 < result["total_cached_tokens"] < result["total_input_tokens"]
    assert result["mean_tpot_ms"] > 0
    assert len(result["server"]["cache"]) >= 2


def test_a_template_longer_than_the_input_is_named_and_not_taken_for_a_warm_cache(bench, server):
    result = bench(
        server.url, "--backend openai-chat --api-key k --num-prompts 2 --input-len 2 --output-len 2"
    ).result
    [warning] = [warning for warning in result["warnings"] if "bottleneck" not in warning]
    assert "its template alone takes" in warning


def test_the_wrong_port_gives_one_sentence(bench, server):
    assert "a gRPC port grpc://" in bench(f"http://{server.grpc_address}").err
    assert "does not speak HTTP/2" in bench(server.url.replace("http", "grpc")).err
