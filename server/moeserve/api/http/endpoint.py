"""Makes a FastAPI route of a handler: msgspec reads its body within the limits, and writes its reply."""

import asyncio
import codecs
import inspect
from collections.abc import Awaitable, Callable
from types import UnionType
from typing import Any, TypeVar, get_args

import msgspec
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from moeserve.api.access import as_request_error
from moeserve.api.http.call import Call, EventStream, Text, encode_json
from moeserve.api.http.errors import ErrorReply
from moeserve.frontend.input import bounded_json
from moeserve.frontend.input.admission import too_large, too_slow

Result = TypeVar("Result")


class Route(APIRoute):
    """The handler's signature and docstring describe the route.

    Its first parameter is the `Call`. One named `body` is a msgspec type; any others are FastAPI's path and
    query parameters. It returns a Struct, `Text`, or an `EventStream` whose events have the type `event`.
    """

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[Any]],
        *,
        event: Any = None,
        error: Any = ErrorReply,
        is_probe: bool = False,
    ) -> None:
        signature = inspect.signature(handler, eval_str=True)
        _, *parameters = signature.parameters.values()
        returned = signature.return_annotation
        self.method, self.event, self.error, self.is_probe = method, event, error, is_probe
        self.body = signature.parameters["body"].annotation if "body" in signature.parameters else None
        self.reply = get_args(returned)[0] if isinstance(returned, UnionType) else returned

        async def endpoint(request: Request, **given: Any) -> Any:
            call = request.scope["call"]
            if self.body:
                given["body"] = await _read_body(request, call, self.body)
            result = await _unless_caller_leaves(request.receive, handler(call, **given))
            return _response(result, call.request_id)

        *own, _ = inspect.signature(endpoint).parameters.values()
        passed_on = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name != "body"]
        endpoint.__signature__ = inspect.Signature([*own, *passed_on])  # type: ignore[attr-defined]
        super().__init__(
            path,
            endpoint,
            methods=[method],
            operation_id=handler.__name__,
            summary=inspect.getdoc(handler),
            response_class=Response,
        )


async def _read_body(request: Request, call: Call, kind: Any) -> Any:
    """The content type is not looked at, since `curl -d` sends that of a form."""
    limits = call.frontend.settings.limits
    if int(request.headers.get("content-length", 0)) > limits.max_request_bytes:
        raise too_large(limits)
    body, charge = bytearray(), call.enter_context(call.frontend.body_charge())
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.max_request_bytes:
                    raise too_large(limits)
                charge.raise_to(len(body))
    except TimeoutError:
        raise too_slow(limits) from None
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return bounded_json.decode(bytes(body), kind, limits)


def _response(result: Any, request_id: str) -> Response:
    headers = {"x-request-id": request_id}
    if isinstance(result, Text):
        return Response(result.body, headers=headers, media_type=result.media_type)
    if isinstance(result, msgspec.Struct | dict):
        return Response(encode_json(result), headers=headers, media_type="application/json")
    return _StreamResponse(result, request_id)


class _StreamResponse(Response):
    """Writes straight to the server, with all the events that are waiting in one write."""

    def __init__(self, stream: EventStream, request_id: str) -> None:
        self._stream = stream
        self._request_id = request_id
        self.background = None
        self.raw_headers = [
            (b"content-type", b"text/event-stream"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
            (b"x-request-id", request_id.encode()),
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        # In a task of its own and with the server's own `send`, a token passes none of FastAPI's layers.
        await _unless_caller_leaves(receive, asyncio.create_task(self._write(scope["server_send"])))

    async def _write(self, send: Send) -> None:
        stream = self._stream
        try:
            async for updates in stream.generation:
                if events := b"".join(map(stream.encode, updates)):
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = await stream.finish()
        except Exception as error:
            last = stream.fail(as_request_error(error, self._request_id))
        await send({"type": "http.response.body", "body": last})


async def _unless_caller_leaves(receive: Receive, work: Awaitable[Result]) -> Result:
    """Cancel the work, and raise ClientDisconnect, if the connection closes first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                return await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise ClientDisconnect from None
        raise
