import asyncio
import json
import random
import shutil
import subprocess

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2

from moeserve.errors import StartupError
from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub
from tests.support.certificates import write_certificate
from tests.support.scripted_api import until

METHODS = [
    method
    for module in (pb, vllm_engine_pb2, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
PLAIN = pb.GenerateRequest(prompt="a")


def raw_call(server, method, data=b"", **options):
    return server.channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")(
        data, **options
    )


async def status_of(call):
    try:
        while await call.read() is not grpc.aio.EOF:
            pass
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    return "OK", ""


async def test_only_the_probes_answer_without_a_key(start):
    server = await start(api={"api_key": ["k1", "k2"]})
    for metadata in ([], [("authorization", "Bearer wrong")]):
        answered = set()
        for method in METHODS:
            call = raw_call(server, method, metadata=metadata)
            try:
                await call.read()
                answered.add(method.name)
            except grpc.aio.AioRpcError as error:
                assert error.code().name == "UNAUTHENTICATED"
            call.cancel()
        assert answered == {"Check", "Watch", "HealthCheck"}
    for metadata in ([("authorization", "Bearer k2")], [("x-api-key", "k1")]):
        assert (await server.native.Generate(PLAIN, metadata=metadata)).choices


async def test_health_follows_loading_stalls_and_draining(start, refused):
    server = await start(loaded=False)
    watch = server.health.Watch(health_pb2.HealthCheckRequest(service="moeserve.v1.Inference"))
    serving = health_pb2.HealthCheckResponse(status="SERVING")
    assert await watch.read() != serving
    assert await server.health.Check(health_pb2.HealthCheckRequest(service="liveness")) == serving
    await refused(server.native.Generate(PLAIN), "UNAVAILABLE", "loading")
    await refused(server.health.Check(health_pb2.HealthCheckRequest(service="other")), "NOT_FOUND")
    server.engine.loaded.set()
    assert await watch.read() == serving
    for healthy in (False, True):
        server.engine.healthy = healthy
        assert (await watch.read() == serving) == healthy

    server.engine.moving.clear()
    accepted = server.native.Generate(PLAIN)
    await until(lambda: server.engine.running)
    draining = asyncio.create_task(server.frontend.drain(60))
    assert await watch.read() != serving
    await refused(server.native.Generate(PLAIN), "UNAVAILABLE", "shutting down")
    server.engine.moving.set()
    assert (await accepted).choices[0].text == "Hello."
    await draining


async def test_the_message_limit(start, refused):
    request = pb.TokenizeRequest(prompt="a" * 1000)
    server = await start(limits={"max_request_bytes": request.ByteSize()})
    assert len((await server.native.Tokenize(request)).token_ids) == 1000
    await refused(
        server.native.Tokenize(pb.TokenizeRequest(prompt="a" * 1001)), "RESOURCE_EXHAUSTED", "larger"
    )


@pytest.mark.slow
async def test_a_burst_of_calls_is_queued_not_cancelled(server):
    server.engine.reply = ""
    assert len(await asyncio.gather(*(server.native.Generate(PLAIN) for _ in range(1500)))) == 1500


async def test_fields_are_counted_before_a_message_is_parsed(start, refused):
    server = await start(limits={"max_json_items": 50})
    calls = {"chat": {"messages": [{"role": "assistant", "tool_calls": [{}] * 60}]}}
    for crowded in (calls, {"prompt": "Hi", "sampling": {"stop": ["a"] * 60}}):
        with pytest.raises(grpc.aio.AioRpcError, match="more than 50 fields"):
            await server.native.Generate(pb.GenerateRequest(**crowded))
    packed = pb.GenerateRequest(token_ids={"ids": [5] * 120}, sampling={"temperature": 0.5, "seed": -1})
    assert (await server.native.Generate(packed)).usage.prompt_tokens == 120
    async with grpc.aio.insecure_channel(server.address) as channel:
        await refused(
            channel.unary_unary("/moeserve.v1.Inference/Generate")(b"\xff" * 200), "INVALID_ARGUMENT"
        )


async def test_tls(start, refused, tmp_path):
    certificate, key = write_certificate(tmp_path)
    server = await start(api={"ssl_keyfile": str(key), "ssl_certfile": str(certificate)})
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    async with grpc.aio.secure_channel(server.address, credentials) as channel:
        assert (await InferenceStub(channel).Generate(PLAIN)).choices[0].text == "Hello."
    await refused(server.native.Generate(PLAIN), "UNAVAILABLE")


async def test_a_port_in_use_stops_start_up(start, server):
    with pytest.raises(StartupError, match="--grpc-port"):
        await start(api={"grpc_port": int(server.address.split(":")[1])})


async def test_reflection_answers_each_request_of_a_stream(server):
    requests = [{"list_services": ""}, {"file_containing_symbol": "moeserve.v1.Inference"}]
    stub = reflection_pb2_grpc.ServerReflectionStub(server.channel)
    call = stub.ServerReflectionInfo(reflection_pb2.ServerReflectionRequest(**each) for each in requests)
    listed, described = [response async for response in call]
    assert "moeserve.v1.Inference" in [service.name for service in listed.list_services_response.service]
    assert pb.DESCRIPTOR.serialized_pb in described.file_descriptor_response.file_descriptor_proto


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
async def test_grpcurl_finds_and_calls_the_services_by_reflection(server):
    async def grpcurl(*arguments, data="{}"):
        command = ["grpcurl", "-plaintext", "-d", data, server.address, *arguments]
        return (
            await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
        ).stdout.decode()

    assert {"moeserve.v1.Inference", "vllm.grpc.engine.VllmEngine"} <= set((await grpcurl("list")).split())
    assert "SERVING" in await grpcurl("grpc.health.v1.Health/Check")
    assert json.loads(await grpcurl("vllm.grpc.engine.VllmEngine/GetModelInfo"))["served_model_name"] == "m"
    chat = '{"chat": {"messages": [{"role": "user", "content": "Hi"}]}}'
    assert (
        json.loads(await grpcurl("moeserve.v1.Inference/Generate", data=chat))["choices"][0]["text"]
        == "Hello."
    )


TEXTS = ["", "a", "m", "user", "🦉", "\0", "{", "{}", "[]", "null", "(", "<think>", "none", "x" * 5000]
TEXTS += ['{"type": "object"}', '{"properties": {"a": {"$ref": "#"}}}', '{"messages": 1}', '{"a": "\\ud800"}']
NUMBERS = {
    FieldDescriptor.CPPTYPE_INT32: [-(2**31), -1, 0, 5, 2**31 - 1],
    FieldDescriptor.CPPTYPE_INT64: [-(2**63), -1, 0, 2**63 - 1],
    FieldDescriptor.CPPTYPE_UINT32: [0, 1, 2, 3, 271, 2**32 - 1],
    FieldDescriptor.CPPTYPE_UINT64: [0, 2**64 - 1],
    FieldDescriptor.CPPTYPE_ENUM: [0, 1, 2, 3, 99],
    FieldDescriptor.CPPTYPE_BOOL: [False, True],
}
FLOATS = [0, 1e-40, 0.5, 1, -1, 3e38, float("inf"), float("nan")]
SOUND = {
    pb.GenerateRequest: [
        {"prompt": "a"},
        {"chat": {"messages": [{"role": "user"}], "tools": [{"name": "a"}]}},
    ],
    vllm_engine_pb2.GenerateRequest: [{"text": "a"}],
}


def scalar(field, rng):
    if field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
        return rng.choice(TEXTS) if field.type == FieldDescriptor.TYPE_STRING else rng.randbytes(3)
    return rng.choice(NUMBERS.get(field.cpp_type, FLOATS))


def mutate(message, rng):
    """Sets one field, at any depth, to a value at or past an edge."""
    fields = list(message.DESCRIPTOR.fields)
    fields += [field for field in fields if field.name in ("chat", "sampling", "sampling_params")] * 6
    if not fields:
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, item = field.message_type.fields
        if not item.message_type:
            value[scalar(key, rng)] = scalar(item, rng)
    elif field.message_type:
        mutate(
            (value[0] if value and rng.random() < 0.7 else value.add()) if field.is_repeated else value, rng
        )
    elif field.is_repeated:
        value.append(scalar(field, rng))
    else:
        setattr(message, field.name, scalar(field, rng))


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_generated_messages_never_fault_or_hang(server, count):
    rng = random.Random(count)
    methods = [method for method in METHODS if method.name != "Watch" and not method.client_streaming]
    methods += [method for method in methods if method.name.startswith("Generate")] * 10
    answered = 0
    for _ in range(count):
        method = rng.choice(methods)
        kind = message_factory.GetMessageClass(method.input_type)
        message = kind(**rng.choice(SOUND.get(kind, [{}])))
        for _ in range(rng.randint(1, 4)):
            mutate(message, rng)
        if any(
            getattr(getattr(message, name, None), "ignore_eos", False)
            for name in ("sampling", "sampling_params")
        ):
            continue  # sound, but thousands of tokens long
        data = message.SerializeToString() + (rng.randbytes(4) if rng.random() < 0.05 else b"")
        status, details = await status_of(raw_call(server, method, data, timeout=60))
        expected = status in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED") or "probe" in details
        assert expected, (details, message)
        answered += status == "OK"
    assert answered > count // 5 and not server.engine.running
    assert (await server.native.Generate(PLAIN)).choices[0].text == "Hello."
