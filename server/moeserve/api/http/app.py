"""The ASGI application: it finds the route, checks the key, runs the handler and writes the reply.

A streamed token passes through no middleware and no framework, only the loop in `_stream`.
"""

import asyncio
import codecs
import logging
from collections.abc import Awaitable
from typing import Any

import msgspec
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from moeserve.api.access import key_accepted, request_id_from
from moeserve.api.http.call import Call, EventStream, Route, Text, encode_json
from moeserve.api.http.errors import (
    BodyTooLarge,
    BodyTooSlow,
    ErrorReply,
    Unauthorized,
    UnknownRoute,
    WrongMethod,
    status_of,
)
from moeserve.api.http.routes import ROUTES
from moeserve.frontend.errors import GenerationFailed, RequestError
from moeserve.frontend.input import bounded_json
from moeserve.frontend.input.admission import BodyCharge
from moeserve.frontend.service import Frontend

logger = logging.getLogger(__name__)

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class _CallerLeft(Exception):
    """The connection closed before the reply was complete."""


def build_app(frontend: Frontend) -> ASGIApp:
    api = frontend.settings.api
    if not api.allowed_origins:
        return App(frontend)
    return CORSMiddleware(
        App(frontend),
        allow_origins=api.allowed_origins,
        allow_methods=api.allowed_methods,
        allow_headers=api.allowed_headers,
        allow_credentials=api.allow_credentials,
        expose_headers=("x-request-id", "retry-after"),
    )


class App:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._keys = frontend.settings.api.api_key
        self._limits = frontend.settings.limits
        # A proxy may pass the prefix on, or strip it.
        prefixes = {"", f"/{frontend.settings.api.root_path.strip('/')}".rstrip("/")}
        self._routes = {prefix + route.path: route for route in ROUTES for prefix in prefixes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        request_id = request_id_from(headers.get("x-request-id"))
        writer = _Writer(send, request_id)
        route = self._routes.get(scope["path"].rstrip("/"))
        charge = self._frontend.body_charge()
        try:
            route = self._admit(route, scope["method"], headers)
            arguments = [await self._parse(receive, headers, route.body, charge)] if route.body else []
            with Call(self._frontend, request_id, headers) as call:
                await _unless_caller_leaves(receive, writer.reply(route.handler(call, *arguments)))
        except _CallerLeft:
            pass
        except Exception as error:
            await writer.refuse(_as_request_error(error, request_id), route)
        finally:
            charge.close()

    async def _parse(self, receive: Receive, headers: dict[str, str], kind: Any, charge: BodyCharge) -> Any:
        promised, seconds = headers.get("content-length", ""), self._limits.max_upload_seconds
        try:
            async with asyncio.timeout(seconds):
                body = await _read_body(receive, promised, self._limits.max_request_bytes, charge)
        except TimeoutError:
            raise BodyTooSlow(f"The body took more than {seconds:g} s (--max-upload-seconds).") from None
        return bounded_json.decode(body, kind, self._limits)

    def _admit(self, route: Route | None, method: str, headers: dict[str, str]) -> Route:
        if route is None or route.needs_key:
            presented = (headers.get("authorization"), headers.get("x-api-key"))
            if not any(key_accepted(self._keys, key) for key in presented):
                raise Unauthorized("This route needs a valid key, as `Authorization: Bearer KEY`.")
        if route is None:
            raise UnknownRoute("There is no such route; /openapi.json lists them all.")
        if route.method != ("GET" if method == "HEAD" else method):
            raise WrongMethod(f"{route.path} takes {route.method}.")
        return route


class _Writer:
    def __init__(self, send: Send, request_id: str) -> None:
        self._send = send
        self._request_id = request_id

    async def reply(self, handling: Awaitable[Any]) -> None:
        result = await handling
        if isinstance(result, Text):
            await self._whole(200, result.body.encode(), {"content-type": result.media_type})
        elif isinstance(result, msgspec.Struct | dict):
            await self._whole(200, encode_json(result), {"content-type": "application/json"})
        else:
            await self._stream(result)

    async def refuse(self, error: RequestError, route: Route | None) -> None:
        status = status_of(error)
        headers = {"content-type": "application/json", **_ERROR_HEADERS.get(status, {})}
        if route and isinstance(error, WrongMethod):
            headers["allow"] = route.method
        form = route.error if route and route.error else ErrorReply
        await self._whole(status, encode_json(form.of(error)), headers)

    async def _stream(self, stream: EventStream) -> None:
        await self._start(200, _STREAM_HEADERS)
        try:
            async for updates in stream.generation:
                if events := b"".join(map(stream.encode, updates)):
                    await self._send({"type": "http.response.body", "body": events, "more_body": True})
            last = stream.finish()
        except Exception as error:
            last = stream.fail(_as_request_error(error, self._request_id))
        await self._send({"type": "http.response.body", "body": last})

    async def _whole(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        await self._start(status, headers | {"content-length": str(len(body))})
        await self._send({"type": "http.response.body", "body": body})

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        pairs = (*headers.items(), ("x-request-id", self._request_id))
        encoded = [(name.encode(), value.encode()) for name, value in pairs]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})


async def _read_body(receive: Receive, content_length: str, limit: int, charge: BodyCharge) -> bytes:
    body = bytearray()
    promised = int(content_length) if content_length.isdecimal() else 0
    more = True
    while max(promised, len(body)) <= limit:
        charge.raise_to(len(body))
        if not more:
            return bytes(body).removeprefix(codecs.BOM_UTF8)
        message = await receive()
        if message["type"] == "http.disconnect":
            raise _CallerLeft
        body += message["body"]
        more = message.get("more_body", False)
    raise BodyTooLarge(f"The body is larger than {limit:,} bytes (--max-request-bytes).")


async def _unless_caller_leaves(receive: Receive, work: Awaitable[None]) -> None:
    """Cancel the work, and raise _CallerLeft, if the connection closes first."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
    except TimeoutError:
        if deadline.expired():
            raise _CallerLeft from None
        raise


def _as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    logger.error("A request met an unexpected error.", exc_info=error, extra={"request_id": request_id})
    return GenerationFailed("The server met an unexpected error; its log has the details.")
