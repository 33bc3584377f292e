"""Around every call: the key is checked, the message read within the limits, and errors given a status."""

import asyncio
import contextlib
import logging
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext as Context

from moeserve.api.access import accepted_key, check_origin, log_refusal, request_id_from
from moeserve.api.grpc import bounded_proto
from moeserve.api.grpc.relay import PREFIX_BYTES, TICKET_HEADER, Relay, Upload
from moeserve.frontend import errors
from moeserve.frontend.input.admission import FREE_BODY_BYTES, BodyCharge, too_large, too_slow
from moeserve.frontend.service import Frontend

logger = logging.getLogger(__name__)

# They need no key, and take only small messages.
PROBES = frozenset(
    {
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/vllm.grpc.engine.VllmEngine/HealthCheck",
    }
)
MAX_PROBE_BYTES = 1024

_DETAILS_BYTES = 2000  # clients refuse trailers past 8 KiB, and escaping may triple the text
_INFLATE_BYTES = 2**20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Unimplemented(errors.RequestError):
    def __init__(self) -> None:
        super().__init__("This server does not have this method.")


_STATUS = {
    errors.InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT,
    errors.Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    errors.ForeignOrigin: grpc.StatusCode.PERMISSION_DENIED,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.BodyTooSlow: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.BodyTooLarge: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Overloaded: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    Unimplemented: grpc.StatusCode.UNIMPLEMENTED,
}


class Guard(grpc.aio.ServerInterceptor):
    """grpcio is told that every method takes a stream, so that it reads nothing until it is asked to."""

    def __init__(self, frontend: Frontend, relay: Relay) -> None:
        self._frontend = frontend
        self._api, self._limits = frontend.settings.api, frontend.settings.limits
        self._relay = relay

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata or ())
        upload = self._relay.claim(metadata.get(TICKET_HEADER, ""))
        handler = await continuation(details)

        async def call(requests: AsyncIterator[bytes], context: Context) -> Any:
            async with _statuses(context, details.method if handler else "an unknown method", metadata):
                check_origin(self._api, metadata.get("origin"), None)
                if details.method not in PROBES and accepted_key(self._api, metadata) is None:
                    raise errors.Unauthorized("Send an API key as `authorization: Bearer KEY`.")
                if handler is None:
                    raise Unimplemented
                if upload is None:
                    raise errors.Unavailable("The call waited too long to be taken.")
                with self._frontend.body_charge() as charge:
                    read = partial(self._read, context, upload, charge, details.method in PROBES)
                    return await self._run(handler, read, context)

        streams = handler is None or handler.response_streaming
        wrap = grpc.stream_stream_rpc_method_handler if streams else grpc.stream_unary_rpc_method_handler
        return wrap(call, response_serializer=handler and handler.response_serializer)

    async def _run(self, handler: Any, read: Callable[[Any], Awaitable[Any]], context: Context) -> Any:
        kind = handler.request_deserializer.__self__  # the class whose FromString it is
        if handler.request_streaming:  # only reflection

            async def requests() -> AsyncIterator[Any]:
                while (request := await read(kind)) is not None:
                    yield request

            async for response in handler.stream_stream(requests(), context):
                await context.write(response)
            return None
        if (request := await read(kind)) is None:
            raise errors.InvalidRequest("The call has no message.")
        # Our streaming methods write to their context, so both kinds are plain coroutines.
        return await (handler.unary_stream or handler.unary_unary)(request, context)

    async def _read(
        self, context: Context, upload: Upload, charge: BodyCharge, is_probe: bool, kind: Any
    ) -> Any:
        """The next message, or None at the end."""
        refusal: errors.RequestError = too_slow(self._limits)

        def admit(size: int) -> None:
            if is_probe and size > MAX_PROBE_BYTES:
                raise errors.BodyTooLarge(
                    f"A probe's message must not be larger than {MAX_PROBE_BYTES} bytes."
                )
            if size > self._limits.max_request_bytes:
                raise too_large(self._limits)

        def take(size: int) -> None:
            admit(size)
            charge.raise_to(size)

        def on_arrival() -> None:
            nonlocal refusal
            try:
                take(upload.arrived - PREFIX_BYTES)
            except errors.RequestError as error:
                refusal, upload.on_arrival = error, _ignore
                if not deadline.expired():
                    deadline.reschedule(0)

        try:
            async with asyncio.timeout(self._limits.max_upload_seconds) as deadline:
                await upload.announced.wait()
                admit(upload.size)
                take(upload.arrived - PREFIX_BYTES)
                upload.on_arrival = on_arrival
                data = await context.read()
        except TimeoutError:
            raise refusal from None
        finally:
            upload.on_arrival = _ignore
        if data is grpc.aio.EOF:
            return None
        take(len(data))
        if upload.compressed:
            data = await _inflate(data, take)
        return await bounded_proto.decode(data, kind, self._limits)


def _ignore() -> None:
    pass


async def _inflate(data: bytes, take: Callable[[int], None]) -> bytes:
    """A kilobyte can become a megabyte, so each piece is charged before the next is made."""
    inflater, whole, piece_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), bytearray(), FREE_BODY_BYTES
    while not inflater.eof:
        piece = inflater.decompress(data, piece_bytes)
        if not piece and not inflater.eof:
            raise DecodeError
        whole += piece
        take(len(whole))
        data, piece_bytes = inflater.unconsumed_tail, _INFLATE_BYTES
        await asyncio.sleep(0)
    return bytes(whole)


@contextlib.asynccontextmanager
async def _statuses(context: Context, method: str, metadata: dict[str, str]) -> AsyncIterator[None]:
    try:
        yield
        return
    except errors.RequestError as raised:
        error = raised.with_traceback(None)  # its frames hold the message
    except (DecodeError, zlib.error):
        error = errors.InvalidRequest("The request is not this method's message.")
    except NotImplementedError:
        error = Unimplemented()
    except grpc.aio.BaseError:
        raise  # an abort, or a write to a caller that has left
    except Exception:
        logger.exception("A gRPC call failed.")
        error = errors.GenerationFailed("The server failed to answer; its log has the cause.")
    code = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), grpc.StatusCode.INTERNAL)
    named = dict(context.trailing_metadata() or ()).get("x-request-id") or metadata.get("x-request-id")
    log_refusal(method, code.name, error, request_id_from(named))
    await context.abort(code, str(error).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore"))
