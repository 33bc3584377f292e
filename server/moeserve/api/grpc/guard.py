"""What happens around every call: the key is checked, the message decoded, and errors given their status."""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from moeserve.api.access import accepted_key
from moeserve.api.grpc import bounded_proto
from moeserve.config.api import ApiSettings, Limits
from moeserve.frontend import errors

logger = logging.getLogger(__name__)

# The probes, which need no key.
OPEN_METHODS = frozenset(
    {
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/vllm.grpc.engine.VllmEngine/HealthCheck",
    }
)

_STATUS = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnknownModel: grpc.StatusCode.NOT_FOUND,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_DETAILS_BYTES = 2000  # clients refuse trailers past 8 KiB, and escaping may triple the text


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiSettings, limits: Limits) -> None:
        self._keys = keys
        self._limits = limits

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata or ())
        if details.method not in OPEN_METHODS and accepted_key(self._keys, metadata) is None:
            return grpc.stream_stream_rpc_method_handler(_refuse_key)
        handler = await continuation(details)
        if handler is None or handler.request_streaming:
            return handler
        return _guarded(handler, self._limits)


async def _refuse_key(_requests: Any, context: grpc.aio.ServicerContext) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "Send an API key as `authorization: Bearer KEY`.")


def _guarded(handler: Any, limits: Limits) -> Any:
    """Streaming methods here write to their context, so both kinds are plain coroutines."""
    behaviour = handler.unary_stream or handler.unary_unary
    kind = handler.request_deserializer.__self__  # the class whose FromString it is

    async def call(data: bytes, context: grpc.aio.ServicerContext) -> Any:
        async with _statuses(context):
            return await behaviour(await bounded_proto.decode(data, kind, limits), context)

    wrap = (
        grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.unary_unary_rpc_method_handler
    )
    return wrap(call, response_serializer=handler.response_serializer)


@contextlib.asynccontextmanager
async def _statuses(context: grpc.aio.ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except errors.RequestError as error:
        code = next(
            (code for kind, code in _STATUS.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL
        )
        await context.abort(
            code, str(error).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
        )
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The request is not this method's message.")
    except NotImplementedError:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "This server does not have this method.")
    except grpc.aio.BaseError:
        raise  # an abort, or a write to a caller that has left
    except Exception:
        logger.exception("A gRPC call failed.")
        await context.abort(grpc.StatusCode.INTERNAL, "The server failed to answer; its log has the cause.")
