import json

import pydantic
import pytest

from tests.support.scripted_api import MAX_MODEL_LEN

HI = [{"role": "user", "content": "Hi"}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": %d}}\n</tool_call>'


async def test_whole_reply(sdk, engine):
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    messages = [{"role": "developer", "content": "Be kind."}, {"role": "user", "content": parts}]
    reply = await sdk.chat.completions.create(model="m", messages=messages)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Hello.", "stop")
    (sent,) = engine.submitted
    assert sent.text == (
        "<|im_start|>system\nBe kind.<|im_end|><|im_start|>user\nHi\nthere<|im_end|><|im_start|>assistant\n"
    )
    assert sent.sampling.max_tokens == MAX_MODEL_LEN - len(sent.prompt)


async def test_each_choice_of_a_stream_opens_with_its_role(sdk):
    stream = await sdk.chat.completions.create(
        model="m", messages=HI, stream=True, n=2, max_completion_tokens=2
    )
    choices = [chunk.choices[0] async for chunk in stream]
    for index in (0, 1):
        seen = [(c.delta.role, c.delta.content, c.finish_reason) for c in choices if c.index == index]
        assert seen == [("assistant", "", None), (None, "H", None), (None, "e", "length")]


@pytest.mark.parametrize("tokens_per_step", [1, 7, 999])
async def test_reasoning_and_calls_are_the_same_streamed_and_whole(sdk, engine, tokens_per_step):
    engine.reply, engine.tokens_per_step = f"<think>hmm</think>Sure.\n{CALL % 5}\n{CALL % 6}", tokens_per_step
    request = {"model": "m", "messages": HI, "tools": [ADD]}
    whole = await sdk.chat.completions.create(**request)
    async with sdk.chat.completions.stream(**request) as stream:
        streamed = await stream.get_final_completion()
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("hmm", "hmm", "Sure.")
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
        assert calls == [("add", {"a": 2, "b": 5}), ("add", {"a": 2, "b": 6})]
        assert len({call.id for call in message.tool_calls}) == 2
        assert choice.finish_reason == "tool_calls"
    assert whole.usage.completion_tokens_details.reasoning_tokens == 5


async def test_a_named_tool_is_enforced_and_finishes_with_stop(sdk, engine):
    engine.reply = CALL % 5
    named = {"type": "function", "function": {"name": "add"}}
    reply = await sdk.chat.completions.create(model="m", messages=HI, tools=[ADD], tool_choice=named)
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == ("stop", None)
    assert reply.choices[0].message.tool_calls[0].function.name == "add"
    assert engine.submitted[0].sampling.grammar


async def test_a_tool_history_reaches_the_prompt(sdk, engine):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    history = [
        {"role": "assistant", "content": None, "reasoning": "so", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "7"},
    ]
    await sdk.chat.completions.create(model="m", messages=HI + history, tools=[ADD], reasoning_effort="none")
    assert engine.submitted[0].text.endswith(
        '<think>so</think><tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call><|im_end|>'
        "<|im_start|>tool\n7<|im_end|><|im_start|>assistant\n<think></think>"
    )


async def test_reasoning_can_be_left_out_and_budgeted(sdk, engine):
    engine.reply = "<think>hmm</think>Four"
    extra = {"include_reasoning": False, "thinking_token_budget": 9}
    message = (await sdk.chat.completions.create(model="m", messages=HI, extra_body=extra)).choices[0].message
    assert (message.reasoning, message.content) == (None, "Four")
    assert engine.submitted[0].sampling.thinking.budget == 9


async def test_parse_with_a_pydantic_model(sdk, engine):
    class City(pydantic.BaseModel):
        population: int

    engine.reply = '{"population": 3}'
    reply = await sdk.chat.completions.parse(model="m", messages=HI, response_format=City)
    assert reply.choices[0].message.parsed == City(population=3)
    assert "population" in engine.submitted[0].sampling.grammar


async def test_every_spelling_of_a_format_gives_a_grammar(http, engine):
    schema = {"type": "object", "properties": {"zebra": {"type": "integer"}}}
    for fields in [
        {"structured_outputs": {"json": schema}},
        {"structured_outputs": {"regex": "zebra+"}},
        {"structured_outputs": {"choice": ["zebra", "b"]}},
        {"structured_outputs": {"grammar": 'root ::= "zebra"'}},
        {"guided_json": json.dumps(schema)},
        {"guided_regex": "zebra"},
        {"guided_choice": ["zebra"]},
        {"guided_grammar": 'root ::= "zebra"'},
        {"regex": "zebra"},
        {"structured_outputs": {"json_object": True, "whitespace_pattern": "(zebra)?"}},
        {"response_format": {"type": "json_object"}, "guided_whitespace_pattern": "(zebra)?"},
    ]:
        reply = await http.post("/v1/chat/completions", json={"messages": HI, **fields})
        assert reply.status_code == 200, reply.text
        assert "zebra" in engine.submitted[-1].sampling.grammar


async def test_logprobs_carry_the_bytes_of_split_characters(sdk, engine):
    engine.reply = "é"
    request = {"model": "m", "messages": HI, "logprobs": True, "top_logprobs": 2, "max_tokens": 2}
    whole = (await sdk.chat.completions.create(**request)).choices[0].logprobs.content
    assert bytes(byte for token in whole for byte in token.bytes).decode() == "é"
    assert [other.logprob for other in whole[0].top_logprobs] == [-0.25, -1.0]
    chunks = [chunk.choices[0] async for chunk in await sdk.chat.completions.create(**request, stream=True)]
    assert [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.content] == whole


async def test_continuing_the_final_message(sdk, engine):
    messages = [*HI, {"role": "assistant", "content": "Well: "}]
    extra = {"continue_final_message": True, "echo": True}
    reply = await sdk.chat.completions.create(model="m", messages=messages, extra_body=extra)
    assert engine.submitted[0].text.endswith("assistant\nWell: ")
    assert reply.choices[0].message.content == "Well: Hello."


async def test_allowed_tools_limit_the_calls_but_not_the_prompt(sdk, engine):
    other = {"type": "function", "function": {"name": "zebra"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [ADD]}}
    await sdk.chat.completions.create(model="m", messages=HI, tools=[ADD, other], tool_choice=choice)
    (sent,) = engine.submitted
    assert "zebra" in sent.text and "add" in sent.sampling.grammar and "zebra" not in sent.sampling.grammar


async def test_a_custom_tool_and_its_history(sdk, engine):
    digits = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-7]+"}}
    tools = [{"type": "custom", "custom": {"name": "dial", "format": digits}}]
    engine.reply = '<tool_call>{"name": "dial", "arguments": {"input": "42"}}</tool_call>'
    message = (await sdk.chat.completions.create(model="m", messages=HI, tools=tools)).choices[0].message
    assert (message.tool_calls[0].type, message.tool_calls[0].custom.input) == ("custom", "42")
    assert "[0-7]+" in engine.submitted[0].sampling.grammar
    await sdk.chat.completions.create(model="m", messages=[*HI, message], tools=tools)
    assert engine.reply in engine.submitted[1].text


async def test_deepseeks_thinking_and_prefix(sdk, engine):
    await sdk.chat.completions.create(model="m", messages=HI, extra_body={"thinking": {"type": "disabled"}})
    assert engine.submitted[0].text.endswith("<think></think>")
    await sdk.chat.completions.create(
        model="m", messages=[*HI, {"role": "assistant", "content": "So", "prefix": True}]
    )
    assert engine.submitted[1].text.endswith("assistant\nSo")
    engine.reply = "on</think>Four"
    thought = {"role": "assistant", "reasoning_content": "Go ", "prefix": True}
    message = (await sdk.chat.completions.create(model="m", messages=[*HI, thought])).choices[0].message
    assert engine.submitted[2].text.endswith("assistant\n<think>Go ")
    assert (message.reasoning, message.content) == ("on", "Four")


@pytest.mark.parametrize("path", ["completions", "chat/completions", "responses", "messages"])
@pytest.mark.parametrize("field", ["return_routed_experts", "return_hidden_states"])
async def test_what_cannot_be_returned_is_refused(http, path, field):
    given = {"completions": {"prompt": "Hi"}, "responses": {"input": "Hi"}}.get(path, {"messages": HI})
    replies = [
        await http.post(f"/v1/{path}", json={**given, "max_tokens": 1, field: on}) for on in (False, True)
    ]
    assert [reply.status_code for reply in replies] == [200, 400]
    assert field in replies[1].json()["error"]["message"]
