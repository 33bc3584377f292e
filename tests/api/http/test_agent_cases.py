"""Requests that coding agents send, with the templates of the models that failed on them."""

import contextlib
import json
from pathlib import Path

import httpx
import pytest

from tests.support.scripted_api import TOKENIZER, serving

ROOT = Path(__file__).parents[4]
CASES = ROOT / "shared/cases/agents"
pytestmark = pytest.mark.skipif(not CASES.exists(), reason="the cases are not here")


async def run(name, model_output="Hello."):
    case = json.loads((CASES / f"{name}.json").read_text())
    async with contextlib.AsyncExitStack() as stack:
        chat = {"chat_template": str(ROOT / case["server"]["chat_template"])}
        server = await stack.enter_async_context(serving(chat=chat))
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=server.url, timeout=60))
        server.engine.reply = case.get("model_output", model_output)
        reply = await http.post(case["route"], json=case["request"])
    assert reply.status_code == 200, reply.text
    tokens = reply.json().get("tokens") or server.engine.submitted[0].prompt
    return reply.json(), TOKENIZER.decode(tokens, skip_special_tokens=False)


async def test_allowed_tools():
    reply, _ = await run("allowed-tools-choice")
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "read_log", "arguments": '{"path": "harbour.log"}'}


async def test_thinking_without_an_effort_takes_the_templates_default():
    assert "set to xhigh" in (await run("effort-unknown-to-template"))[1]


async def test_a_late_system_message_keeps_the_loops_thought():
    _, prompt = await run("late-system-message-drops-thought")
    assert "Count its lines first." in prompt and "Keep it short." in prompt


async def test_a_tool_reference():
    assert "<tool_response>\ntide_table" in (await run("messages-tool-reference"))[1]


async def test_namespaced_tools():
    call = "<function=mcp__harbour__tide_table>\n<parameter=port>\nOban\n</parameter>\n</function>"
    reply, prompt = await run("responses-namespace-tools", f"</think><tool_call>\n{call}\n</tool_call>")
    item = reply["output"][-1]
    assert (item["type"], item["namespace"], item["name"]) == ("function_call", "mcp__harbour", "tide_table")
    assert "tide_table" in prompt
