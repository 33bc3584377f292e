"""Requests in all three APIs, against the prompts of DeepSeek's own renderers."""

import json
from pathlib import Path

import msgspec
import pytest

from moeserve.api.http.anthropic.request import MessagesRequest
from moeserve.api.http.openai.chat_request import ChatRequest
from moeserve.api.http.openai.responses_request import ResponseRequest
from moeserve.api.http.openai.responses_tools import ResponseTools
from tests.support.chat_model import CHATML, chat_format, write_chat_model

VECTORS = Path(__file__).parents[4] / "shared/cases/deepseek"
pytestmark = pytest.mark.skipif(not VECTORS.exists(), reason="DeepSeek's vectors are not here")


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("model"), CHATML)  # the renderer overrules it
    models = {name: chat_format(folder, name) for name in ("deepseek_v4", "deepseek_v41")}

    def render(model_type, api, request):
        model = models[model_type]
        if api != "resp":
            body = msgspec.convert(request, ChatRequest if api == "chat" else MessagesRequest)
            return model.render(body.chat())
        body = msgspec.convert(request, ResponseRequest)
        tools = ResponseTools(body.tools or [], model.prompts.in_namespace)
        return model.render(body.convert("", body.items, tools).chat)

    return render


def test_prompts_equal_those_of_deepseek_recipe(render):
    cases = json.loads((VECTORS / "recipe-prompts.json").read_text())
    for case in cases:
        # It leaves out a plain-text document, which we show.
        expected = case["prompt"].replace("[Unsupported document type: text/plain]", "x")
        assert render(case["model_type"], case["api"], case["request"]) == expected, case["name"]
    assert cases


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_prompts_equal_those_of_the_v4_encoder(render, number):
    given = json.loads((VECTORS / f"encoding_v4/test_input_{number}.json").read_text())
    request = given if isinstance(given, dict) else {"messages": given}
    request |= {"reasoning_effort": "none" if number == 4 else "low", "add_generation_prompt": False}
    expected = (VECTORS / f"encoding_v4/test_output_{number}.txt").read_text()
    assert render("deepseek_v4", "chat", request) == expected


def test_a_developer_message_does_not_run_on(render):
    case = json.loads((VECTORS.parent / "agents/deepseek-developer-message-runs-on.json").read_text())
    # Its prompt has no effort text, which the renderer leaves out only for a low effort.
    request = case["request"] | {"reasoning_effort": "low"}
    assert render(case["server"]["model_type"], "chat", request) == case["expected"]["prompt"]
