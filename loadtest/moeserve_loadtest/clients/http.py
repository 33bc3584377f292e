"""The OpenAI completions and chat protocols, over server-sent events."""

import time
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from moeserve_loadtest.clients import base
from moeserve_loadtest.clients.base import ServedModel, Stream
from moeserve_loadtest.errors import BenchError, NotReadyError
from moeserve_loadtest.results.records import Record, Request
from moeserve_loadtest.settings import Endpoint

# Under the five seconds after which uvicorn closes an idle connection: reusing one just then fails a request.
KEEP_ALIVE_SECONDS = 2
# Which of these a port with another protocol causes depends on timing.
HANG_UPS = (
    aiohttp.ClientResponseError,
    aiohttp.ServerDisconnectedError,
    aiohttp.ClientOSError,
    ConnectionError,
)
WRONG_PORT = "it gave no answer in HTTP (a TLS port needs https://, and a gRPC port grpc://)"


class Delta(Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class Choice(Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class PromptDetails(Struct, gc=False):
    cached_tokens: int | None = None


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Event(Struct, gc=False):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None  # SGLang's errors are flat, and say "error" here


class ModelList(Struct):
    data: list[ServedModel]


def open_session(endpoint: Endpoint, timeout: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=not endpoint.insecure
        ),
        timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=base.CONNECT_TIMEOUT),
        # A compressing proxy would hold chunks back.
        headers={"content-type": "application/json", "accept-encoding": "identity"} | endpoint.headers,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class HttpClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._session = open_session(endpoint, endpoint.timeout)
        self._decode = msgspec.json.Decoder(Event).decode

    async def models(self) -> list[ServedModel]:
        url, timeout = self._endpoint.base_url, aiohttp.ClientTimeout(total=base.CONNECT_TIMEOUT)
        try:
            async with self._session.get(f"{url}/v1/models", timeout=timeout) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            hung_up = isinstance(error, HANG_UPS) and not isinstance(error, aiohttp.ClientConnectorError)
            raise NotReadyError(
                f"Cannot reach a server at {url}: {WRONG_PORT if hung_up else _reason(error)}."
            ) from error
        if status in (401, 403):
            raise BenchError(f"The server at {url} refused the API key (HTTP {status}): {base.KEY_HINT}.")
        if status in (502, 503, 504):
            raise NotReadyError(f"The server at {url} is not ready (HTTP {status}).")
        try:
            return msgspec.json.decode(body, type=ModelList).data
        except ValueError:
            return []

    async def send(self, request: Request) -> Record:
        url, body = self._endpoint.base_url + self._endpoint.route, self._encode(request)
        stream = Stream(request)
        try:
            async with self._session.post(url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    stream.record.fail(f"HTTP {response.status}", _error_message(await response.read()))
                elif not await self._read(response, stream):
                    stream.record.fail(
                        base.MALFORMED, f"The reply was {response.content_type}, with no events."
                    )
        except TimeoutError:
            stream.time_out()
        except aiohttp.ClientPayloadError:
            stream.record.fail(base.CUT_OFF, "The connection closed in the middle of the reply.")
        except (aiohttp.ClientError, OSError) as error:
            stream.record.fail(base.CONNECTION, _reason(error))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            stream.record.fail(base.MALFORMED, str(error))
        return stream.close()

    async def aclose(self) -> None:
        await self._session.close()

    def _encode(self, request: Request) -> bytes:
        endpoint = self._endpoint
        body: dict[str, Any] = {"model": endpoint.model, "stream": True}
        if endpoint.chat:
            body |= {"messages": request.messages, "max_completion_tokens": request.max_tokens}
        else:
            body |= {"prompt": request.prompt, "max_tokens": request.max_tokens}
        options = {"include_usage": True} | (endpoint.body.get("stream_options") or {})
        return msgspec.json.encode(body | endpoint.body | {"stream_options": options})

    async def _read(self, response: aiohttp.ClientResponse, stream: Stream) -> bool:
        """Reads to the end of the reply, and says whether it held any event."""
        unfinished, any_event = b"", False
        async for data in response.content.iter_any():
            now = time.perf_counter()
            lines = (unfinished + data).split(b"\n")
            unfinished = lines.pop()
            for line in lines:
                if line.startswith(b"data:"):
                    any_event = True
                    self._take(line[5:].strip(), now, stream)
        if unfinished.startswith(b"data:") and unfinished.endswith(b"}"):
            self._take(unfinished[5:], now, stream)
        return any_event

    def _take(self, payload: bytes, now: float, stream: Stream) -> None:
        if not payload or payload == b"[DONE]":
            return
        event = self._decode(payload)
        if event.error or event.object == "error":
            stream.record.fail(base.STREAM_ERROR, _error_message(payload))
            return
        total = None
        if (usage := event.usage) and (total := usage.completion_tokens) is not None:
            details = usage.prompt_tokens_details
            stream.usage(usage.prompt_tokens or 0, total, details.cached_tokens if details else None)
        if not event.choices:
            return
        choice = event.choices[0]
        if choice.finish_reason:
            stream.record.finish_reason = choice.finish_reason
        if (delta := choice.delta) is None:
            stream.chunk(now, choice.text or "", total)
            return
        text = (delta.reasoning or delta.reasoning_content or "") + (delta.content or "")
        if delta.tool_calls:
            text += " "
        if text or not delta.role or choice.finish_reason:
            stream.chunk(now, text, total)


def _error_message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict):
            found = found.get(key, found)
    return str(found)


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    return base.describe_network_error(error)
