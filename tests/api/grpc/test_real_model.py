"""The default model over gRPC: directly, and behind the smg gateway. `.ci/gateway` runs this."""

import json
import re
import shutil
import socket
import subprocess

import grpc
import httpx
import jsonschema
import openai
import pytest

from moeserve.v1 import inference_pb2 as pb
from moeserve.v1.inference_pb2_grpc import InferenceStub
from tests.support.server import running_server, wait_until

pytestmark = [pytest.mark.real_model, pytest.mark.slow]

CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris today?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PLACE = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "millions": {"type": "integer", "minimum": 0, "maximum": 40},
        "coast": {"type": "boolean"},
    },
    "required": ["city", "millions", "coast"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city"}
TOOL = {**FUNCTION, "parameters_json": json.dumps(CITY)}


@pytest.fixture(scope="module")
def server():
    with running_server("--served-model-name=m", "--max-model-len=2048") as server:
        yield server


@pytest.fixture(scope="module")
def generate(server):
    def generate(chat, structured_output=None, **sampling):
        sampling = {"temperature": 0, "max_tokens": 80, **sampling}
        request = pb.GenerateRequest(chat=chat, sampling=sampling, structured_output=structured_output)
        return InferenceStub(channel).Generate(request)

    with grpc.insecure_channel(server.grpc_address) as channel:
        yield generate


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def gateway(server):
    if not shutil.which("smg"):
        pytest.skip("needs smg")
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    process = subprocess.Popen(
        ["smg", "launch", *flags.split(), "--worker-urls", f"grpc://{server.grpc_address}"]
    )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def routes():
        assert process.poll() is None
        try:
            return client.completions.create(model="m", prompt="a", max_tokens=1)
        except openai.APIError:
            return None

    try:
        wait_until(routes, 120)
        yield client
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("tool", [TOOL, {**TOOL, "strict": True}], ids=["free", "strict"])
def test_a_tool_is_called_and_its_result_used(generate, tool):
    (choice,) = generate({"messages": WEATHER, "tools": [tool]}).choices
    (call,) = choice.tool_calls
    assert (call.name, json.loads(call.arguments_json), choice.text) == ("get_weather", {"city": "Paris"}, "")
    assert choice.finish.reason == pb.FINISH_REASON_TOOL_CALLS

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "rain"}'}
    history = [*WEATHER, {"role": "assistant", "tool_calls": [call]}, result]
    assert "17" in generate({"messages": history, "tools": [tool]}).choices[0].text


def test_a_required_call_is_made_even_when_none_is_needed(generate):
    chat = {"messages": CAPITAL, "tools": [TOOL], "tool_mode": "TOOL_MODE_REQUIRED"}
    (choice,) = generate(chat).choices
    assert choice.tool_calls and not choice.text
    jsonschema.validate(json.loads(choice.tool_calls[0].arguments_json), CITY)


def test_sampled_replies_match_their_schema(generate):
    messages = [{"role": "user", "content": "Describe a city of your choice in JSON."}]
    sampling = {"n": 16, "temperature": 1.2, "seed": 0, "max_tokens": 1000}  # room for all white space
    choices = generate({"messages": messages}, {"json_schema": json.dumps(PLACE)}, **sampling).choices
    assert {choice.finish.reason for choice in choices} == {pb.FINISH_REASON_STOP}
    assert len({choice.text for choice in choices}) > 4
    for choice in choices:
        jsonschema.validate(json.loads(choice.text), PLACE)


def test_the_gateway_gives_the_reply_and_usage_that_we_give(gateway, generate):
    messages = [{"role": "system", "content": "Be brief."}, *CAPITAL]
    own = generate({"messages": messages})
    options = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 80}
    whole = gateway.chat.completions.create(**options)
    chunks = list(
        gateway.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    )
    streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    assert whole.choices[0].message.content == streamed == own.choices[0].text and "Paris" in streamed
    for usage in (whole.usage, chunks[-1].usage):
        assert usage.prompt_tokens == own.usage.prompt_tokens
        assert usage.completion_tokens == own.usage.completion_tokens


def test_the_gateway_gets_stop_strings_logprobs_and_refusals(gateway):
    counting = gateway.completions.create(
        model="m", prompt="1, 2, 3,", temperature=0, stop=[" 6"], max_tokens=30
    )
    assert counting.choices[0].text == " 4, 5,"
    scored = gateway.chat.completions.create(
        model="m", messages=CAPITAL, max_tokens=2, logprobs=True, top_logprobs=3
    )
    assert [len(token.top_logprobs) for token in scored.choices[0].logprobs.content] == [3, 3]
    with pytest.raises(openai.BadRequestError, match="context"):
        gateway.completions.create(model="m", prompt="a b " * 3000)


def test_the_gateway_gets_schemas_and_required_calls(gateway):
    options = {"model": "m", "temperature": 0, "max_tokens": 80}
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    reply = gateway.chat.completions.create(**options, messages=CAPITAL, response_format=form)
    jsonschema.validate(json.loads(reply.choices[0].message.content), PLACE)
    tools = [{"type": "function", "function": {**FUNCTION, "parameters": CITY}}]
    reply = gateway.chat.completions.create(**options, messages=WEATHER, tools=tools, tool_choice="required")
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Paris"}


def test_leaving_the_gateway_frees_the_request(gateway, server):
    def metric(name):
        return float(re.search(rf"(?m)^vllm:{name}\S* (\S+)", httpx.get(f"{server.url}/metrics").text)[1])

    before = metric("generation_tokens_total")
    endless = {"max_tokens": 2000, "extra_body": {"ignore_eos": True}}
    with gateway.completions.create(model="m", prompt="Once", stream=True, **endless) as stream:
        next(stream)
        wait_until(lambda: metric("num_requests_running") == 1)
    wait_until(lambda: metric("num_requests_running") == 0)
    assert metric("generation_tokens_total") - before < 2000
