"""Around every call: the key is checked, the message read within the limits, and errors given a status."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext as Context

from moeserve.api.access import accepted_key, as_request_error, check_origin, log_refusal, request_id_from
from moeserve.api.grpc import bounded_proto
from moeserve.api.grpc.relay import PREFIX_BYTES, TICKET_HEADER, Relay, Upload
from moeserve.frontend import errors
from moeserve.frontend.input.admission import FREE_BODY_BYTES, BodyCharge, too_large, too_slow
from moeserve.frontend.service import Frontend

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
_LARGE_BYTES = 2**22
_LARGE_AT_ONCE = 2
_TURN_SECONDS = 1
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
        self._turns = asyncio.Semaphore(_LARGE_AT_ONCE)

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata or ())
        upload = self._relay.claim(metadata.get(TICKET_HEADER, ""))
        handler = await continuation(details)

        async def answer(context: Context) -> Any:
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

        async def call(requests: AsyncIterator[bytes], context: Context) -> Any:
            try:
                return await answer(context)
            except grpc.aio.BaseError:
                raise  # a write to a caller that has left
            except Exception as error:
                status = _status_of(
                    error, details.method if handler else "an unknown method", metadata, context
                )
            # Not inside `except`: grpcio keeps an abort in a cycle, and the error's frames hold the message.
            return await context.abort(*status)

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

        with contextlib.ExitStack() as turn:
            try:
                async with asyncio.timeout(self._limits.max_upload_seconds) as deadline:
                    await upload.announced.wait()
                    admit(upload.size)
                    if upload.size > _LARGE_BYTES:
                        await self._take_turn(turn)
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

    async def _take_turn(self, turn: contextlib.ExitStack) -> None:
        """A burst of large messages waits with its senders. A slow one goes on, but gives up its turn."""
        await self._turns.acquire()
        turn.callback(self._turns.release)
        turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)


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


def _status_of(error: Exception, method: str, metadata: dict[str, str], context: Context) -> tuple[Any, str]:
    """The code and the details, which are logged as a refusal."""
    named = dict(context.trailing_metadata() or ()).get("x-request-id") or metadata.get("x-request-id")
    request_id = request_id_from(named)
    if isinstance(error, DecodeError | zlib.error):
        error = errors.InvalidRequest("The request is not this method's message.")
    elif isinstance(error, NotImplementedError):
        error = Unimplemented()
    refusal = as_request_error(error, request_id)
    code = next(
        (code for kind, code in _STATUS.items() if isinstance(refusal, kind)), grpc.StatusCode.INTERNAL
    )
    log_refusal(method, code.name, refusal, request_id)
    return code, str(refusal).encode(errors="replace")[:_DETAILS_BYTES].decode(errors="ignore")
