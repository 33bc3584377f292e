"""In every API, a call that broke or was cut is text, and the reply is accepted as history."""

import json

import pytest

HI = {"role": "user", "content": "Hi"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "path": {"type": "string"}}}
START = '<tool_call>\n{"name": "write", "arguments": {"text": "' + "x" * 200 + '", '
SOUND = START + '"path": "a"}}\n</tool_call>'
ARGUMENTS = {"text": "x" * 200, "path": "a"}


async def chat(sdk, claude, history, stream, max_tokens, strict):
    tools = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA, "strict": strict}}]
    request = {"model": "m", "messages": history, "tools": tools, "max_tokens": max_tokens}
    if stream:
        deltas = [c.choices[0].delta async for c in await sdk.chat.completions.create(**request, stream=True)]
    else:
        deltas = [(await sdk.chat.completions.create(**request)).choices[0].message]
    calls = [call for delta in deltas for call in delta.tool_calls or ()]
    text = "".join(delta.content or "" for delta in deltas)
    message = {"role": "assistant", "content": text, "tool_calls": calls}
    return [json.loads(call.function.arguments) for call in calls], text, [message]


async def responses(sdk, claude, history, stream, max_tokens, strict):
    tools = [{"type": "function", "name": "write", "parameters": SCHEMA, "strict": strict}]
    request = {"model": "m", "input": history, "tools": tools, "max_output_tokens": max_tokens}
    if stream:
        events = await sdk.responses.create(**request, stream=True)
        items = [event.item async for event in events if event.type == "response.output_item.done"]
    else:
        items = (await sdk.responses.create(**request)).output
    text = "".join(item.content[0].text for item in items if item.type == "message")
    return [json.loads(item.arguments) for item in items if item.type == "function_call"], text, items


async def messages(sdk, claude, history, stream, max_tokens, strict):
    tools = [{"name": "write", "input_schema": SCHEMA, "strict": strict}]
    request = {"model": "m", "messages": history, "tools": tools, "max_tokens": max_tokens}
    if stream:
        async with claude.messages.stream(**request) as events:
            blocks = (await events.get_final_message()).content
    else:
        blocks = (await claude.messages.create(**request)).content
    text = "".join(block.text for block in blocks if block.type == "text")
    calls = [block.input for block in blocks if block.type == "tool_use"]
    return calls, text, [{"role": "assistant", "content": blocks}]


@pytest.mark.parametrize("ask", [chat, responses, messages])
async def test_only_sound_calls_come_back_as_calls(sdk, claude, engine, ask):
    engine.tokens_per_step = 16
    for reply, max_tokens, strict, sound in [
        (START + '"path" = = }', 999, False, 0),
        (START, 999, False, 0),
        (SOUND, 220, False, 0),
        (SOUND, 220, True, 0),
        (SOUND + SOUND, 500, False, 1),
    ]:
        for stream in (False, True):
            engine.reply = reply
            calls, text, history = await ask(sdk, claude, [HI], stream, max_tokens, strict)
            assert calls == [ARGUMENTS] * sound and "x" * 100 in text
            await ask(sdk, claude, [HI, *history, HI], False, 1, strict)
            assert text in engine.submitted[-1].text


@pytest.mark.parametrize(
    ("path", "tool", "event"),
    [
        ("chat/completions", {"function": {"name": "write"}}, '"delta":{}'),
        ("responses", {"type": "function", "name": "write"}, "event: response.in_progress"),
        ("messages", {"name": "write", "input_schema": SCHEMA}, "event: ping"),
    ],
)
async def test_a_stream_is_not_silent_while_a_call_is_held(http, engine, monkeypatch, path, tool, event):
    engine.reply, engine.tokens_per_step = SOUND, 16
    body = {"messages": [HI], "input": "Hi", "max_tokens": 999, "tools": [tool], "stream": True}
    monkeypatch.setattr("moeserve.api.http.heartbeat.QUIET_SECONDS", 0)
    assert (await http.post(f"/v1/{path}", json=body)).text.count(event) > 10
