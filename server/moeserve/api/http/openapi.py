"""Adds to FastAPI's OpenAPI document what it cannot see: the msgspec types of bodies, replies and errors."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from moeserve.api.http.call import Text
from moeserve.api.http.endpoint import Route


def add_schemas(
    build: Callable[[], dict[str, Any]], routes: Sequence[Route], has_keys: bool
) -> dict[str, Any]:
    document = build()
    types = {kind for route in routes for kind in (route.body, route.reply, route.event, route.error)}
    listed = sorted(types - {None, Text}, key=str)
    schemas, components = msgspec.json.schema_components(listed, ref_template="#/components/schemas/{name}")
    schema_of = dict(zip(listed, schemas, strict=True))
    document["components"] = {
        "schemas": document.get("components", {}).get("schemas", {}) | components,
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    for route in routes:
        operation = document["paths"][route.path_format][route.method.lower()]
        operation |= _operation(route, schema_of, has_keys and not route.is_probe)
    return document


def _operation(route: Route, schema_of: dict[Any, Any], needs_key: bool) -> dict[str, Any]:
    operation: dict[str, Any] = {}
    refusals = {
        "403": "The request comes from a web page whose origin is not allowed.",
        "503": "The server is loading, shutting down, or its engine has stopped.",
    }
    if route.body or route.param_convertors:
        refusals["400"] = "The request is not valid; the message names the field or the limit."
        refusals["404"] = "The model, or what else the request names, is not here."
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json(schema_of[route.body])}
        refusals["408"] = "The body took too long to arrive."
        refusals["413"] = "The body is too large."
        refusals["429"] = "The queue is full; `Retry-After` says when to try again."
    if needs_key:
        operation["security"] = [{"key": []}]
        refusals["401"] = "The key is missing or wrong."
    text = {"text/plain": {"schema": {"type": "string"}}}
    content: dict[str, Any] = text if route.reply is Text else _json(schema_of[route.reply])
    if route.event:
        data = {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": schema_of[route.event],
        }
        event = {"type": "object", "properties": {"data": {"anyOf": [{"const": "[DONE]"}, data]}}}
        content["text/event-stream"] = {"schema": event}
        refusals["500"] = "The engine failed this request."
    error = _json(schema_of[route.error])
    operation["responses"] = {
        "200": {"description": "The reply.", "content": content},
        **{status: {"description": why, "content": error} for status, why in sorted(refusals.items())},
    }
    return operation


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
