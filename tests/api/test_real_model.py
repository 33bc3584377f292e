"""Unmodified SDKs against the real default model."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.server import running_server

pytestmark = pytest.mark.real_model

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}


class Answer(pydantic.BaseModel):
    capital: Literal["Berlin", "Paris", "Rome"]


def test_the_sdks_get_sensible_answers():
    with running_server("--served-model-name", "m", "--max-model-len", 1024, "--api-key", "k") as server:
        check_openai(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0))
        check_anthropic(anthropic.Anthropic(base_url=server.url, api_key="k", max_retries=0))


def check_openai(client):
    greedy = {"model": "m", "temperature": 0}
    chat = client.chat.completions
    whole = chat.create(**greedy, messages=CAPITAL, max_tokens=10).choices[0].message.content
    assert "Paris" in whole
    chunks = chat.create(**greedy, messages=CAPITAL, max_tokens=10, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole

    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]
    reply = chat.create(**greedy, messages=WEATHER, tools=tools, tool_choice="required", max_tokens=60)
    call = reply.choices[0].message.tool_calls[0].function
    assert call.name == "get_weather" and "Paris" in json.loads(call.arguments)["city"]

    parsed = chat.parse(**greedy, messages=CAPITAL, response_format=Answer, max_tokens=40)
    assert parsed.choices[0].message.parsed == Answer(capital="Paris")
    assert client.responses.create(**greedy, input=CAPITAL, max_output_tokens=10).output_text == whole


def check_anthropic(client):
    greedy = {"model": "m", "extra_body": {"temperature": 0}}
    with client.messages.stream(**greedy, messages=CAPITAL, max_tokens=10) as stream:
        assert "Paris" in stream.get_final_text()
    tools = [TOOL | {"input_schema": CITY}]
    message = client.messages.create(
        **greedy, messages=WEATHER, tools=tools, tool_choice={"type": "any"}, max_tokens=60
    )
    assert message.stop_reason == "tool_use" and "Paris" in message.content[0].input["city"]
