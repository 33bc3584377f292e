import contextlib
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1 import health_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2_grpc

from moeserve.api.grpc.server import start_grpc
from moeserve.v1 import inference_pb2_grpc
from tests.support.scripted_api import serving


@pytest.fixture
async def start():
    """Starts a scripted server with the given settings, and connects to it."""
    async with contextlib.AsyncExitStack() as stack:

        async def start(**settings):
            server = await stack.enter_async_context(serving(**settings))
            listener = await start_grpc(server.frontend)
            stack.push_async_callback(listener.stop, 0)
            address = f"127.0.0.1:{listener.port}"
            channel = await stack.enter_async_context(grpc.aio.insecure_channel(address))
            return SimpleNamespace(
                **vars(server),
                address=address,
                channel=channel,
                native=inference_pb2_grpc.InferenceStub(channel),
                vllm=vllm_engine_pb2_grpc.VllmEngineStub(channel),
                health=health_pb2_grpc.HealthStub(channel),
            )

        yield start


@pytest.fixture
async def server(start):
    return await start()


@pytest.fixture
def refused():
    """Awaits a call that must fail with this status, and with these words in its message."""

    async def refused(call, status, words=""):
        assert (await call.code()).name == status, await call.details()
        assert words in await call.details()

    return refused
