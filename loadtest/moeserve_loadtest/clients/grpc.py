"""moeserve's own gRPC service."""

import asyncio
import ssl
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote, urlsplit

from google.protobuf import json_format
from google.protobuf.message import DecodeError
from grpc import StatusCode

from moeserve.v1 import inference_pb2 as pb
from moeserve_loadtest.clients import base
from moeserve_loadtest.clients.base import ServedModel, Stream
from moeserve_loadtest.clients.http2 import Http2Session, NotHttp2Error
from moeserve_loadtest.errors import BenchError, NotReadyError
from moeserve_loadtest.results.records import Message, Record, Request, text_of
from moeserve_loadtest.settings import GRPC_PORT, Endpoint

SERVICE = "moeserve.v1.Inference"
PREFIX_BYTES = 5  # before each message: whether it is compressed, and its length
STATUS_NAMES = {str(code.value[0]): code.name for code in StatusCode}
# What gRPC makes of a proxy's own answer.
HTTP_STATUSES = {"401": "UNAUTHENTICATED", "403": "PERMISSION_DENIED", "404": "UNIMPLEMENTED"}
FINISH_REASONS = {code: name.removeprefix("FINISH_REASON_").lower() for name, code in pb.FinishReason.items()}


class StatusError(Exception):
    def __init__(self, status: str, details: str) -> None:
        super().__init__(details or status)
        self.status = status


class GrpcClient:
    def __init__(self, endpoint: Endpoint) -> None:
        url = urlsplit(endpoint.base_url)
        self._endpoint, self._address = endpoint, url.netloc
        self._template = _template(endpoint)
        self._tls = _tls_context(endpoint) if url.scheme in ("grpcs", "https") else None
        port = url.port or (443 if self._tls else GRPC_PORT)
        self._session = Http2Session(url.hostname or "", port, self._tls)
        self._headers = {
            ":method": "POST",
            ":scheme": "https" if self._tls else "http",
            ":authority": url.netloc,
            "content-type": "application/grpc",
            "te": "trailers",
        } | {name.lower(): value for name, value in endpoint.headers.items()}

    async def models(self) -> list[ServedModel]:
        info, server = pb.GetModelInfoResponse(), f"The server at {self._address}"
        try:
            async with asyncio.timeout(base.CONNECT_TIMEOUT):
                await self._call("GetModelInfo", b"", info.ParseFromString)
        except (OSError, DecodeError) as error:
            reason = self._reason(error)
            raise NotReadyError(f"Cannot reach a gRPC server at {self._address}: {reason}.") from error
        except StatusError as error:
            if error.status in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
                raise BenchError(f"{server} refused the API key: {base.KEY_HINT}.") from error
            if error.status == "UNIMPLEMENTED":
                raise BenchError(f"{server} does not offer the service {SERVICE}.") from error
            raise NotReadyError(f"{server} is not ready: {str(error).rstrip('.')}.") from error
        return [ServedModel(name, info.root or None, info.max_model_len or None) for name in info.names]

    async def send(self, request: Request) -> Record:
        message = self._message(request).SerializeToString()
        stream = Stream(request)
        record = stream.record
        try:
            async with asyncio.timeout(self._endpoint.timeout):
                await self._call("GenerateStream", message, lambda reply: _take(reply, stream))
        except TimeoutError:
            stream.time_out()
        except StatusError as error:
            record.fail(base.STREAM_ERROR if record.times else f"gRPC {error.status}", str(error))
        except OSError as error:
            record.fail(base.CUT_OFF if record.times else base.CONNECTION, self._reason(error))
        except DecodeError as error:
            record.fail(base.MALFORMED, str(error))
        return stream.close()

    async def aclose(self) -> None:
        self._session.close()

    async def _call(self, method: str, message: bytes, take: Callable[[bytes], object]) -> None:
        unfinished = b""

        def receive(data: bytes) -> None:
            nonlocal unfinished
            unfinished += data
            while len(unfinished) >= (end := PREFIX_BYTES + int.from_bytes(unfinished[1:PREFIX_BYTES])):
                take(unfinished[PREFIX_BYTES:end])
                unfinished = unfinished[end:]

        headers = {":path": f"/{SERVICE}/{method}"} | self._headers
        reply = await self._session.post(headers, len(message).to_bytes(PREFIX_BYTES) + message, receive)
        if "grpc-status" not in reply:
            code = reply.get(":status", "")
            raise StatusError(HTTP_STATUSES.get(code, "UNAVAILABLE"), f"HTTP {code}, with no gRPC status")
        if (status := STATUS_NAMES.get(reply["grpc-status"], "UNKNOWN")) != "OK":
            raise StatusError(status, unquote(reply.get("grpc-message", "")))

    def _reason(self, error: Exception) -> str:
        if isinstance(error, NotHttp2Error):
            advice = "is this its gRPC port?" if self._tls else "check the port, or use grpcs:// for TLS"
            return f"it does not speak HTTP/2 ({advice})"
        return base.describe_network_error(error)

    def _message(self, request: Request) -> pb.GenerateRequest:
        message = pb.GenerateRequest()
        message.CopyFrom(self._template)
        message.sampling.max_tokens = request.max_tokens
        if self._endpoint.chat:
            message.chat.messages.extend(map(_chat_message, request.messages))
        else:
            message.prompt = request.prompt
        return message


def _template(endpoint: Endpoint) -> pb.GenerateRequest:
    """Sampling fields may be given flat, as over HTTP. Token ids come back so that they can be counted."""
    fields: dict[str, Any] = {"model": endpoint.model, "return_token_ids": True, "sampling": {}}
    for name, value in endpoint.body.items():
        (fields["sampling"] if name in pb.Sampling.DESCRIPTOR.fields_by_name else fields)[name] = value
    try:
        return json_format.ParseDict(fields, pb.GenerateRequest())
    except json_format.ParseError as error:
        raise BenchError(
            f"--extra-body does not fit GenerateRequest: {str(error).splitlines()[0]}"
        ) from error


def _chat_message(message: Message) -> pb.Message:
    calls = []
    for call in message.get("tool_calls") or []:
        function = call.get("function", {})
        arguments = str(function.get("arguments", ""))
        calls.append(pb.ToolCall(id=call.get("id"), name=function.get("name"), arguments_json=arguments))
    content = message.get("content")
    parts = [_part(part) for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    has_images = any(part.image_url for part in parts)
    return pb.Message(
        role=message["role"],
        content="" if has_images else text_of(message),
        parts=parts if has_images else [],
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id"),
    )


def _part(part: Message) -> pb.ContentPart:
    if image := part.get("image_url"):
        return pb.ContentPart(image_url=str(image.get("url") if isinstance(image, dict) else image))
    return pb.ContentPart(text=str(part.get("text", "")))


def _take(data: bytes, stream: Stream) -> None:
    now, reply, record = time.perf_counter(), pb.GenerateStreamResponse.FromString(data), stream.record
    if reply.HasField("delta"):
        delta = reply.delta
        before = int(record.totals[-1]) if record.totals else 0
        stream.chunk(now, delta.reasoning + delta.text, before + len(delta.token_ids))
        if reason := delta.finish.reason:
            record.finish_reason = FINISH_REASONS.get(reason, "other")
    if reply.HasField("usage"):
        stream.usage(reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.cached_tokens)


def _tls_context(endpoint: Endpoint) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if endpoint.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
