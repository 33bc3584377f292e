"""The FastAPI application: who is let in, and how a refusal is written."""

from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware import Middleware
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

import moeserve
from moeserve.api.access import accepted_key, as_request_error, check_origin, log_refusal, request_id_from
from moeserve.api.http.call import Call, encode_json
from moeserve.api.http.endpoint import Route
from moeserve.api.http.errors import ErrorReply, WrongMethod, status_of
from moeserve.api.http.openapi import add_schemas
from moeserve.api.http.routes import ROUTES
from moeserve.config.api import ApiSettings
from moeserve.frontend.errors import InvalidRequest, NotFound, RequestError, Unauthorized
from moeserve.frontend.service import Frontend

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


def build_app(frontend: Frontend) -> ASGIApp:
    api = frontend.settings.api
    routed, root_path = _build_fastapi(api), f"/{api.root_path.strip('/')}".rstrip("/")

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        with Call(frontend, request_id_from(headers.get("x-request-id")), headers) as call:
            path = scope["path"].rstrip("/") or "/"  # a redirect would lose a POST in many clients
            scope.update(path=path, root_path=root_path, call=call, server_send=send)
            await routed(scope, receive, send)

    return app


def _build_fastapi(api: ApiSettings) -> FastAPI:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=api.allowed_origins,
        allow_methods=api.allowed_methods,
        allow_headers=api.allowed_headers,
        allow_credentials=api.allow_credentials,
        expose_headers=("x-request-id", "retry-after"),
    )
    app = FastAPI(
        title="moeserve",
        version=moeserve.__version__,
        routes=list(ROUTES),
        # A browser's preflight carries no key, and an allowed page must be able to read a 401.
        middleware=[
            Middleware(_Gate, api, _check_origin),
            *([cors] if api.allowed_origins else []),
            Middleware(_Gate, api, _check_key),
        ],
        exception_handlers={HTTPException: _refuse_route, RequestValidationError: _refuse_parameter},
        docs_url=None,  # both pages load their scripts from another site
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # ours cover gRPC too
    )
    app.openapi = partial(add_schemas, app.openapi, ROUTES, bool(api.api_key))  # type: ignore[method-assign]
    return app


class _Gate:
    """Runs a check before the application, and turns an error of either into a reply."""

    def __init__(self, app: ASGIApp, api: ApiSettings, check: Callable[[ApiSettings, Request], None]) -> None:
        self._app = app
        self._check = partial(check, api)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._check(request)
            await self._app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await _refusal(request, as_request_error(error, scope["call"].request_id))(scope, receive, send)


def _check_origin(api: ApiSettings, request: Request) -> None:
    check_origin(api, request.headers.get("origin"), request.headers.get("host"))


def _check_key(api: ApiSettings, request: Request) -> None:
    if accepted_key(api, request.headers) is None and not ((route := _route_of(request)) and route.is_probe):
        raise Unauthorized("This route needs a valid key, as `Authorization: Bearer KEY`.")


def _routes_at(request: Request) -> list[Route]:
    return [route for route in ROUTES if route.matches(request.scope)[0] != Match.NONE]


def _route_of(request: Request) -> Route | None:
    return next(iter(_routes_at(request)), None)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    if error.status_code != 405:
        return _refusal(request, NotFound("There is no such route; /openapi.json lists them all."))
    allowed = ", ".join(route.method for route in _routes_at(request)) or "GET"
    response = _refusal(request, WrongMethod(f"This route takes {allowed}."))
    response.headers["allow"] = allowed
    return response


async def _refuse_parameter(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    return _refusal(request, InvalidRequest(f"{first['msg']}.", first["loc"][1]))


def _refusal(request: Request, error: RequestError) -> Response:
    route, status, request_id = _route_of(request), status_of(error), request.scope["call"].request_id
    if not (route and route.is_probe and status == 503):  # that is a probe's answer
        where = f"{request.method} {route.path_format if route else 'to an unknown route'}"
        log_refusal(where, status, error, request_id)
    body = encode_json((route.error if route else ErrorReply).of(error))
    headers = {"x-request-id": request_id, **_ERROR_HEADERS.get(status, {})}
    return Response(body, status, headers, "application/json")
