"""One port for both services, health and reflection."""

import asyncio
import contextlib
import secrets
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from smg_grpc_proto.generated import vllm_engine_pb2, vllm_engine_pb2_grpc

from moeserve.api.grpc.engine_service import EngineService
from moeserve.api.grpc.guard import Guard
from moeserve.api.grpc.inference_service import InferenceService
from moeserve.api.grpc.relay import MAX_FRAME_BYTES, ClientSide, Relay
from moeserve.api.listener import BACKLOG, listen, tls_context
from moeserve.config import Settings
from moeserve.frontend.errors import NotFound
from moeserve.frontend.service import Frontend
from moeserve.v1 import inference_pb2, inference_pb2_grpc

_SERVICES = (
    inference_pb2.DESCRIPTOR.services_by_name["Inference"].full_name,
    vllm_engine_pb2.DESCRIPTOR.services_by_name["VllmEngine"].full_name,
)
_WATCH_SECONDS = 0.2
_IDLE_SECONDS = 600
_FLUSH_SECONDS = 1


class GrpcServer:
    def __init__(self, server: grpc.aio.Server, listener: asyncio.Server, relay: Relay) -> None:
        self.port: int = listener.sockets[0].getsockname()[1]
        self._server = server
        self._listener = listener
        self._relay = relay

    async def stop(self, grace: float) -> None:
        self._listener.close()
        await self._server.stop(grace)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_SECONDS):
                for connection in list(self._relay.connections):
                    await connection.closed.wait()


class _Health(health_pb2_grpc.HealthServicer):
    """Asks the frontend each time, as a rank that stalls sends no event."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def Check(self, request: Any, context: grpc.aio.ServicerContext) -> Any:
        response = self._status(request.service)
        if response.status == response.SERVICE_UNKNOWN:
            raise NotFound("This server has no such service.")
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
    tls, header_seconds = tls_context(settings.api, "h2"), settings.limits.max_header_seconds
    port = listen(settings.api, settings.api.grpc_port, "--grpc-port")
    relay = Relay(str(frontend.run_dir / f"grpc-{secrets.token_hex(3)}"), header_seconds)
    server = grpc.aio.server(interceptors=[Guard(frontend, relay)], options=_options(settings))
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(frontend), server)
    vllm_engine_pb2_grpc.add_VllmEngineServicer_to_server(EngineService(frontend), server)
    health_pb2_grpc.add_HealthServicer_to_server(_Health(frontend), server)
    reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    server.add_insecure_port(f"unix:{relay.grpcio_socket}")
    await server.start()
    listener = await asyncio.get_running_loop().create_server(
        lambda: ClientSide(relay),
        sock=port,
        backlog=BACKLOG,
        ssl=tls,
        ssl_handshake_timeout=header_seconds if tls else None,
    )
    return GrpcServer(server, listener, relay)


def _options(settings: Settings) -> list[tuple[str, int]]:
    return [
        # With these, a message that the guard has not asked for takes 64 KiB at most.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.max_frame_size", MAX_FRAME_BYTES),
        ("grpc.per_message_decompression", 0),
        ("grpc.max_connection_idle_ms", 1000 * _IDLE_SECONDS),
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
