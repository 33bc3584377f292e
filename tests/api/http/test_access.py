import logging
import ssl

import anthropic
import httpx
import pytest

from moeserve.api.http.routes import ROUTES
from moeserve.errors import StartupError
from tests.support.certificates import write_certificate
from tests.support.scripted_api import serving

HI = {"prompt": "Hi"}


async def test_only_the_probes_are_open_without_a_key():
    async with (
        serving(api={"api_key": ["one", "two"]}) as server,
        httpx.AsyncClient(base_url=server.url) as http,
    ):
        for headers in (
            {},
            {"authorization": "Bearer"},
            {"authorization": "Bearer on"},
            {"x-api-key": b"\xff"},
        ):
            replies = {
                route.path: await http.request(route.method, route.path, headers=headers) for route in ROUTES
            }
            open_paths = {path for path, reply in replies.items() if reply.status_code != 401}
            assert open_paths == {"/live", "/health", "/ready", "/metrics"}
        for path in ("/nothing", "/health/%2e%2e/version", "/version/", "/openapi.json"):
            assert (await http.get(path)).status_code == 401
        for key in ("Bearer one", "bearer two"):
            assert (
                await http.post("/v1/completions", json=HI, headers={"authorization": key})
            ).status_code == 200
        async with anthropic.AsyncAnthropic(base_url=server.url, api_key="two") as claude:
            assert await claude.messages.count_tokens(model="m", messages=[{"role": "user", "content": "Hi"}])


async def test_request_ids(http):
    reply = await http.post("/v1/completions", json=HI, headers={"x-request-id": "job-7"})
    assert (reply.headers["x-request-id"], reply.json()["id"]) == ("job-7", "cmpl-job-7")
    for unsafe in ("a\tb", "x" * 999, '"><b>'):
        made = (await http.get("/nothing", headers={"x-request-id": unsafe})).headers["x-request-id"]
        assert made.isalnum() and len(made) == 32


async def test_cors_is_off_until_an_origin_is_named(http):
    origin = {"origin": "https://app.example"}
    preflight = origin | {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert "access-control-allow-origin" not in (await http.get("/version", headers=origin)).headers
    api = {"allowed_origins": [origin["origin"]], "api_key": ["k"]}
    async with serving(api=api) as server, httpx.AsyncClient(base_url=server.url) as http:
        assert (await http.options("/v1/completions", headers=preflight)).status_code == 200
        refused = await http.get("/version", headers=origin)
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
            401,
            origin["origin"],
        )
        other = await http.options("/v1/completions", headers=preflight | {"origin": "https://other.example"})
        assert other.status_code == 403


@pytest.mark.parametrize(
    ("api", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"origin": "https://page.example"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ({}, {"origin": "http://rebound.example:8000", "host": "rebound.example:8000"}, 403),
        ({}, {"origin": "http://[::1]:8000", "host": "[::1]:8000"}, 200),
        ({"api_key": ["k"]}, {"origin": "https://chat.example", "host": "chat.example"}, 200),
        ({"api_key": ["k"]}, {"origin": "https://page.example"}, 403),
        ({"allowed_origins": ["https://page.example"]}, {"origin": "https://page.example"}, 200),
        ({"allowed_origins": ["https://page.example"]}, {"origin": "https://page.example.org"}, 403),
        ({"allowed_origins": ["*"]}, {"origin": "https://page.example"}, 200),
    ],
)
async def test_a_foreign_page_cannot_make_a_browser_post(api, headers, status):
    async with serving(api=api) as server, httpx.AsyncClient(base_url=server.url, verify=False) as http:
        headers = headers | {"content-type": "text/plain", "x-api-key": "k"}
        for path in ("/v1/completions", "/reset_prefix_cache"):
            assert (await http.post(path, content='{"prompt": "Hi"}', headers=headers)).status_code == status
        assert len(server.engine.submitted) == server.engine.cache_resets == (status == 200)


async def test_each_refusal_is_logged_without_the_callers_text(http, caplog):
    caplog.set_level(logging.INFO, "moeserve")
    await http.post("/v1/completions", json={"prompt": "private", "temperature": "private"})
    await http.post("/v1/completions", json={"prompt": "private", "guided_regex": "(private"})
    await http.post("/v1/messages", json={"private": 1, "max_tokens": 1})
    await http.get("/v1/models/private")
    await http.get("/private?private")
    await http.get("/health", headers={"origin": "https://private.example"})
    assert [(record.status, record.route, record.field) for record in caplog.records] == [
        (400, "POST /v1/completions", "temperature"),
        (400, "POST /v1/completions", "guided_regex"),
        (400, "POST /v1/messages", "messages"),
        (404, "GET /v1/models/{model}", "model"),
        (404, "GET to an unknown route", None),
        (403, "GET /health", "Origin"),
    ]
    assert "private" not in caplog.text


async def test_a_root_path_may_be_passed_on_or_stripped():
    async with serving(api={"root_path": "/llm/"}) as server, httpx.AsyncClient(base_url=server.url) as http:
        assert (await http.get("/llm/version")).json() == (await http.get("/version")).json()
        assert (await http.get("/llm/openapi.json")).json()["servers"] == [{"url": "/llm"}]


async def test_tls(tmp_path):
    certificate, key = map(str, write_certificate(tmp_path))
    async with (
        serving(api={"ssl_keyfile": key, "ssl_certfile": certificate}) as server,
        httpx.AsyncClient(base_url=server.url, verify=ssl.create_default_context(cafile=certificate)) as http,
    ):
        assert (await http.post("/v1/completions", json=HI)).json()["choices"][0]["text"] == "Hello."
    for api in ({"ssl_keyfile": key}, {"ssl_certfile": key}, {"ssl_certfile": str(tmp_path / "none")}):
        with pytest.raises(StartupError, match=r"TLS|--ssl-certfile"):
            async with serving(api=api):
                pass
