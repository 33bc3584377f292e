"""The OpenAPI document, made from the types that parse the requests and write the replies."""

from collections.abc import Sequence
from typing import Any

import msgspec

import moeserve
from moeserve.api.http.call import Route, Text
from moeserve.api.http.errors import ErrorReply
from moeserve.config.api import ApiSettings

_REFUSALS = {
    "400": "The request is not valid; the message names the field or the limit.",
    "404": "The model is not served here.",
    "408": "The body took too long to arrive.",
    "413": "The body is too large.",
}
_GENERATION_REFUSALS = {
    "429": "The queue is full; `Retry-After` says when to try again.",
    "500": "The engine failed this request.",
}


def build_document(routes: Sequence[Route], api: ApiSettings) -> dict[str, Any]:
    types = {kind for route in routes for kind in (route.body, route.reply, route.event, route.error)}
    listed = sorted(types - {None, Text} | {ErrorReply}, key=str)
    schemas, components = msgspec.json.schema_components(listed, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(listed, schemas, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {"title": "moeserve", "version": moeserve.__version__},
        "servers": [{"url": "/" + api.root_path.strip("/")}],
        "paths": {
            route.path: {
                route.method.lower(): _operation(route, schema_of, route.needs_key and bool(api.api_key))
            }
            for route in routes
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schema_of: dict[Any, Any], needs_key: bool) -> dict[str, Any]:
    refusals = {"503": "The server is loading, shutting down, or its engine has stopped."}
    operation: dict[str, Any] = {"operationId": route.handler.__name__, "summary": route.handler.__doc__}
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json(schema_of[route.body])}
        refusals |= _REFUSALS
    if needs_key:
        operation["security"] = [{"key": []}]
        refusals["401"] = "The key is missing or wrong."
    content: dict[str, Any] = (
        {"text/plain": {"schema": {"type": "string"}}}
        if route.reply is Text
        else _json(schema_of[route.reply])
    )
    if route.event:
        data = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": schema_of[route.event],
        }
        done = {"const": "[DONE]"}
        content["text/event-stream"] = {
            "schema": {"type": "object", "properties": {"data": {"anyOf": [done, data]}}}
        }
        refusals |= _GENERATION_REFUSALS
    error = _json(schema_of[route.error or ErrorReply])
    operation["responses"] = {
        "200": {"description": "The reply.", "content": content},
        **{status: {"description": why, "content": error} for status, why in sorted(refusals.items())},
    }
    return operation


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
