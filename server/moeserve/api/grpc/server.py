"""One port for both services, health and reflection."""

import asyncio
import ssl
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from moeserve.api.grpc.engine_service import EngineService
from moeserve.api.grpc.guard import Guard
from moeserve.api.grpc.inference_service import InferenceService
from moeserve.config import Settings
from moeserve.config.api import ApiSettings
from moeserve.errors import StartupError
from moeserve.frontend.service import Frontend
from moeserve.v1 import inference_pb2, inference_pb2_grpc

_SERVICES = (
    inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name,
    vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"].full_name,
)
_WATCH_SECONDS = 0.2


class GrpcServer:
    def __init__(self, server: grpc.aio.Server, port: int) -> None:
        self.port = port
        self._server = server

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


class _Health(health_pb2_grpc.HealthServicer):
    """Asks the frontend each time, as a rank that stalls sends no event."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Check(self, request: Any, context: grpc.aio.ServicerContext) -> Any:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "This server has no such service.")
        return response

    async def Watch(self, request: Any, context: grpc.aio.ServicerContext) -> None:
        last = None
        while True:
            if (response := self._status(request.service)) != last:
                await context.write(last := response)
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, service: str) -> Any:
        if service == "liveness":
            status = "SERVING" if self._frontend.alive else "NOT_SERVING"
        elif service in ("", *_SERVICES):
            status = "SERVING" if self._frontend.ready else "NOT_SERVING"
        else:
            status = "SERVICE_UNKNOWN"
        return health_pb2.HealthCheckResponse(status=status)


async def start_grpc(frontend: Frontend) -> GrpcServer:
    """Listen at once. Calls get UNAVAILABLE until the frontend is ready."""
    settings = frontend.settings
    guard = Guard(settings.api, settings.limits)
    server = grpc.aio.server(interceptors=[guard], options=_options(settings))
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(frontend), server)
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(EngineService(frontend), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(frontend), server)
    reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    port = _listen(server, settings.api)
    await server.start()
    return GrpcServer(server, port)


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        ("grpc.so_reuseport", int(settings.api.api_server_count > 1)),
        ("grpc.max_receive_message_length", min(settings.limits.max_request_bytes, 2**31 - 1)),
        ("grpc.max_send_message_length", -1),
        # A long call is silent, and gRPC's defaults answer its keep-alive pings with `too_many_pings`.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 1000),
        ("grpc.http2.max_ping_strikes", 0),
        # By default gRPC cancels calls at random once 1,000 wait to be accepted. Our queue decides instead.
        ("grpc.server.max_pending_requests", 2 * settings.limits.max_num_queued_reqs + 1000),
        ("grpc.server.max_pending_requests_hard_limit", 2 * settings.limits.max_num_queued_reqs + 3000),
    ]


def _listen(server: grpc.aio.Server, api: ApiSettings) -> int:
    address = f"[{api.host}]:{api.grpc_port}" if ":" in api.host else f"{api.host}:{api.grpc_port}"
    try:
        if api.ssl_certfile is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(
            address, _credentials(api.ssl_certfile, api.ssl_keyfile or api.ssl_certfile)
        )
    except RuntimeError:
        raise StartupError(f"gRPC cannot listen on {address}; choose another --grpc-port.") from None


def _credentials(certificate: str, key: str) -> grpc.ServerCredentials:
    try:
        # gRPC reports a bad pair only as a failure to bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials([(Path(key).read_bytes(), Path(certificate).read_bytes())])
    except OSError as error:
        raise StartupError(f"--ssl-certfile and --ssl-keyfile must be a PEM pair: {error}.") from None
