"""Stop strings and the token limit, beside thoughts and calls."""

import json

import httpx

from tests.support.scripted_api import serving

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"q": "Q: ' + "x" * 200 + '"}}\n</tool_call>'
THOUGHT = "<think>\nAfter Q: a sum.\n\nEasy.\n</think>\n\n"


async def chat(http, **fields):
    """The reply's text, number of calls and finish reason, which must be the same when streamed."""
    body = {"messages": [{"role": "user", "content": "Go"}], "tools": TOOLS, **fields}
    choice = (await http.post("/v1/chat/completions", json=body)).json()["choices"][0]
    lines = (await http.post("/v1/chat/completions", json={**body, "stream": True})).text.splitlines()
    chunks = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    text, calls = choice["message"]["content"] or "", choice["message"].get("tool_calls") or []
    assert text == "".join(chunk["delta"].get("content") or "" for chunk in chunks)
    assert bool(calls) == any(chunk["delta"].get("tool_calls") for chunk in chunks)
    assert choice["finish_reason"] == chunks[-1]["finish_reason"]
    return text, len(calls), choice["finish_reason"]


async def test_a_stop_string_ends_the_answer_and_nothing_else():
    async with serving() as server, httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        for reply, fields, expected in [
            (THOUGHT + "Four.\nQ: And", {"stop": ["Q:"]}, ("Four.\n", 0, "stop")),
            (THOUGHT + "Four.\n\nAnd", {"stop": ["\n\n"]}, ("Four.", 0, "stop")),
            (THOUGHT + "Four. Q", {"stop": ["Q:"]}, ("Four. Q", 0, "stop")),
            (THOUGHT + "Four.", {"stop": ["</think>"]}, ("", 0, "stop")),
            ("See Q\n\n" + CALL, {"stop": ["Q:", "\n\n"]}, ("See Q", 1, "tool_calls")),
            (CALL + CALL, {"stop": ["</tool_call>"]}, ("", 1, "tool_calls")),
            (CALL[:-20], {"stop": ["Q:"]}, (CALL[: CALL.index("Q:")], 0, "stop")),
            (CALL, {"max_tokens": 190}, (CALL[:200], 0, "length")),
        ]:
            server.engine.reply = reply
            assert await chat(http, **fields) == expected
