"""The document is true, and no request that it suggests, valid or not, gets a 5xx."""

import asyncio
import json

import httpx
import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from moeserve.api.http.routes import ROUTES

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
QUIET = settings(
    deadline=None, derandomize=True, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
SCALARS = st.none() | st.booleans() | st.integers(-3, 300) | st.integers() | st.floats() | st.text(max_size=8)
KEYS = st.sampled_from(["type", "name", "text", "role", "json", "regex", "schema", "format", "$ref", "7", ""])
ODD = SCALARS | st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=5
)
HI = [{"role": "user", "content": "Hi"}]
SCORED = {"prompt_logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
EXAMPLES = {
    "/v1/completions": {"prompt": "Hi", "echo": True, "logprobs": 1, **SCORED},
    "/v1/chat/completions": {
        "messages": HI,
        "tools": [{"function": {"name": "f"}}],
        "logprobs": True,
        **SCORED,
    },
    "/v1/responses": {"input": "Hi", "tools": [{"type": "function", "name": "f"}]},
    "/v1/messages": {"messages": HI, "max_tokens": 99, "tools": [{"name": "f", "input_schema": {}}]},
}


async def test_replies_and_events_match_the_document(http, engine):
    engine.reply = '<think>so</think>Yes.<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    document = (await http.get("/openapi.json")).json()

    def check(value, schema):
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(value)

    for path, body in EXAMPLES.items():
        operation = document["paths"][path]["post"]
        check(body, operation["requestBody"]["content"]["application/json"]["schema"])
        content = operation["responses"]["200"]["content"]
        check((await http.post(path, json=body)).json(), content["application/json"]["schema"])
        event = content["text/event-stream"]["schema"]["properties"]["data"]["anyOf"][1]["contentSchema"]
        lines = (await http.post(path, json=body | {"stream": True})).text.split("\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert len(events) > 5
        for each in events:
            check(each, event)


def fuzz(operation, mode, examples):
    @settings(QUIET, max_examples=examples)
    @given(operation.as_strategy(generation_mode=mode))
    def call(case):
        case.call_and_validate(checks=CHECKS, timeout=60)

    call()


@pytest.mark.parametrize("examples", [5, pytest.param(100, marks=pytest.mark.slow)])
async def test_schemathesis_finds_nothing(server, examples):
    schema = await asyncio.to_thread(schemathesis.openapi.from_url, f"{server.url}/openapi.json")
    for route in ROUTES:
        for mode in GenerationMode if route.body else [GenerationMode.POSITIVE]:
            await asyncio.to_thread(fuzz, schema[route.path_format][route.method], mode, examples)


@pytest.mark.parametrize("examples", [150, pytest.param(3000, marks=pytest.mark.slow)])
async def test_one_odd_value_in_a_good_request(server, examples):
    """Wholly random requests are nearly all refused at their first field; these get further."""
    with httpx.Client(base_url=server.url, timeout=60, verify=False) as http:
        document = (await asyncio.to_thread(http.get, "/openapi.json")).json()

        @settings(QUIET, max_examples=examples)
        @given(st.sampled_from(list(EXAMPLES)), st.data())
        def call(path, data):
            body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
            fields = document["components"]["schemas"][body["$ref"].rpartition("/")[2]]["properties"]
            request = EXAMPLES[path] | {"max_tokens": 20, "max_output_tokens": 20}
            name = data.draw(st.sampled_from(list(fields)))
            request[name] = data.draw(with_an_odd_value(request.get(name)))
            reply = http.post(path, content=json.dumps(request))
            assert reply.status_code in (200, 400, 404) and "unexpected error" not in reply.text

        await asyncio.to_thread(call)


def with_an_odd_value(value):
    """The value with itself, or one part of it at any depth, replaced."""
    if not isinstance(value, list | dict) or not value:
        return ODD

    def replace(key):
        def put(part):
            changed = value.copy()
            changed[key] = part
            return changed

        return with_an_odd_value(value[key]).map(put)

    return ODD | st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))).flatmap(
        replace
    )
