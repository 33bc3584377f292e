"""moeserve's own gRPC service."""

import time
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf import json_format

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub
from moeserve_loadtest.clients import base
from moeserve_loadtest.clients.base import ServedModel, Stream
from moeserve_loadtest.errors import BenchError, NotReadyError
from moeserve_loadtest.records import Message, Record, Request, text_of
from moeserve_loadtest.settings import Target

Code = grpc.StatusCode
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


class GrpcClient:
    def __init__(self, target: Target) -> None:
        url = urlsplit(target.base_url)
        self._target, self._address = target, url.netloc
        self._template = _template(target)
        self._metadata = tuple(target.headers.items())
        if url.scheme in ("grpcs", "https"):
            credentials = grpc.ssl_channel_credentials()
            self._channel = grpc.aio.secure_channel(self._address, credentials, CHANNEL_OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    async def models(self) -> list[ServedModel]:
        try:
            info = await self._stub.GetModelInfo(
                pb.GetModelInfoRequest(), metadata=self._metadata, timeout=base.CONNECT_TIMEOUT
            )
        except grpc.aio.AioRpcError as error:
            server, code = f"The server at {self._address}", error.code()
            if code in (Code.UNAUTHENTICATED, Code.PERMISSION_DENIED):
                raise BenchError(f"{server} refused the API key: {base.KEY_HINT}.") from error
            if code == Code.UNIMPLEMENTED:
                raise BenchError(f"{server} does not offer the service moeserve.v1.Inference.") from error
            reason = (error.details() or code.name).rpartition(": ")[2].rstrip(".")
            raise NotReadyError(f"Cannot reach a gRPC server at {self._address}: {reason}.") from error
        return [ServedModel(name, info.root or None, info.max_model_len or None) for name in info.names]

    async def send(self, request: Request) -> Record:
        message = self._message(request)
        stream, total = Stream(request), 0
        call = self._stub.GenerateStream(message, metadata=self._metadata, timeout=self._target.timeout)
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                now = time.perf_counter()
                if reply.HasField("delta"):
                    delta = reply.delta
                    total += len(delta.token_ids)
                    stream.chunk(now, delta.reasoning + delta.text, total)
                    if reason := delta.finish.reason:
                        name = pb.FinishReason.Name(reason) if reason in pb.FinishReason.values() else "other"
                        stream.record.finish_reason = name.removeprefix("FINISH_REASON_").lower()
                if reply.HasField("usage"):
                    usage = reply.usage
                    stream.usage(usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)
        except grpc.aio.AioRpcError as error:
            stream.record.fail(_cause(error.code(), started=total > 0), error.details() or "")
        finally:
            call.cancel()
        return stream.close()

    async def aclose(self) -> None:
        await self._channel.close()

    def _message(self, request: Request) -> pb.GenerateRequest:
        message = pb.GenerateRequest()
        message.CopyFrom(self._template)
        message.sampling.max_tokens = request.max_tokens
        if self._target.chat:
            message.chat.messages.extend(map(_chat_message, request.messages))
        else:
            message.prompt = request.prompt
        return message


def _template(target: Target) -> pb.GenerateRequest:
    """Sampling fields may be given flat, as over HTTP. Token ids come back so that they can be counted."""
    fields: dict[str, Any] = {"model": target.model, "return_token_ids": True, "sampling": {}}
    for name, value in target.body.items():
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
    return pb.Message(
        role=message["role"],
        content=text_of(message),
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id"),
    )


def _cause(code: grpc.StatusCode, started: bool) -> str:
    if code == Code.DEADLINE_EXCEEDED:
        return base.TIMEOUT
    return base.STREAM_ERROR if started else f"gRPC {code.name}"
