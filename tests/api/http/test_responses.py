import json

import openai
import pydantic
import pytest

from tests.support.scripted_api import MAX_MODEL_LEN

ADD = {"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": False}
REPLY = '<think>hmm</think>Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'


async def test_whole_and_streamed_agree(sdk, engine):
    engine.reply = REPLY
    request = {"model": "m", "input": "Hi", "instructions": "Add.", "tools": [ADD, {"type": "web_search"}]}
    whole = await sdk.responses.create(**request)
    async with sdk.responses.stream(**request) as stream:
        events = [event async for event in stream]
        streamed = await stream.get_final_response()
    for response in (whole, streamed):
        reasoning, _, call = response.output
        assert (reasoning.content[0].text, response.output_text) == ("hmm", "Sure.")
        assert (call.name, call.arguments, response.status) == ("add", '{"a": 2}', "completed")
        assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for kind, text in [
        ("reasoning_text", "hmm"),
        ("output_text", "Sure."),
        ("function_call_arguments", '{"a": 2}'),
    ]:
        assert "".join(event.delta for event in events if event.type == f"response.{kind}.delta") == text
    assert "system\nAdd." in engine.submitted[0].text and "web_search" not in engine.submitted[0].text


async def test_its_output_is_accepted_as_history(sdk, engine):
    engine.reply = REPLY
    first = await sdk.responses.create(model="m", input="Hi", tools=[ADD])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}
    await sdk.responses.create(model="m", input=[{"role": "user", "content": "Hi"}, *first.output, result])
    assert engine.submitted[1].text.endswith(
        '<|im_start|>assistant\n<think>hmm</think>Sure.<tool_call>{"name": "add", "arguments": {"a": 2}}'
        "</tool_call><|im_end|><|im_start|>tool\n7<|im_end|><|im_start|>assistant\n"
    )


async def test_a_reply_cut_short_is_incomplete(sdk):
    response = await sdk.responses.create(model="m", input="Hi", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("He", "incomplete")


async def test_parse(sdk, engine):
    class City(pydantic.BaseModel):
        population: int

    engine.reply = '{"population": 3}'
    assert (await sdk.responses.parse(model="m", input="Hi", text_format=City)).output_parsed.population == 3
    assert "population" in engine.submitted[0].sampling.grammar


async def test_a_failure_ends_the_stream_with_its_event(sdk, engine):
    engine.fail_after = 2
    *_, last = [event async for event in await sdk.responses.create(model="m", input="Hi", stream=True)]
    assert (last.type, last.response.error.message) == ("response.failed", "The logits are not finite.")


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def both_ways(sdk, **request):
    whole = await sdk.responses.create(model="m", **request)
    events = [event async for event in await sdk.responses.create(model="m", stream=True, **request)]
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    own = {"id", "call_id"}
    assert [item.model_dump(exclude=own) for item in done] == [
        i.model_dump(exclude=own) for i in whole.output
    ]
    return whole, events


async def test_namespaced_and_custom_tools_with_their_history(sdk, engine):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"},
    }
    tools = [{"type": "namespace", "name": "mcp__sums", "description": "Sums.", "tools": [ADD]}, patch]
    engine.reply = call_of("mcp__sums__add", a=2) + call_of("patch", input='say "é"\n')
    first, events = await both_ways(sdk, input="Hi", tools=tools)
    function, custom = first.output
    assert (function.type, function.namespace, function.name) == ("function_call", "mcp__sums", "add")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", 'say "é"\n')
    assert [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"] == [custom.input]
    assert all(text in engine.submitted[0].text for text in ("mcp__sums__add", "Sums.", "grammar:\\nstart"))

    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    results = [
        {"type": "function_call_output", "call_id": function.call_id, "output": [image]},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done"},
    ]
    history = [{"role": "user", "content": "Hi"}, *first.output, *results]
    await sdk.responses.create(model="m", input=history, tools=tools)
    later = engine.submitted[-1].text.removeprefix(engine.submitted[0].text)
    assert later.startswith(
        call_of("mcp__sums__add", a=2) + '<tool_call>{"name": "patch", "arguments": {"input"'
    )
    assert "tool\n[An image was left out" in later and "tool\nDone" in later


async def test_a_tool_search_that_the_client_runs(sdk, engine):
    search = {
        "type": "tool_search",
        "execution": "client",
        "description": "Find.",
        "parameters": {"title": "Q"},
    }
    tools = [search, {**ADD, "defer_loading": True}]
    engine.reply = call_of("tool_search", query="sums")
    (call,) = (await both_ways(sdk, input="Hi", tools=tools))[0].output
    assert (call.type, call.arguments, call.execution) == ("tool_search_call", {"query": "sums"}, "client")
    first = engine.submitted[0].text
    assert "Find." in first and '"Q"' in first and '"add"' not in first

    found = {"type": "namespace", "name": "mcp__sums", "description": "", "tools": [ADD]}
    output = {"type": "tool_search_output", "call_id": call.call_id, "execution": "client", "tools": [found]}
    engine.reply = call_of("mcp__sums__add", a=2)
    history = [{"role": "user", "content": "Hi"}, call, output]
    second = await sdk.responses.create(model="m", input=history, tools=tools)
    assert (second.output[0].namespace, second.output[0].name) == ("mcp__sums", "add")
    assert (
        engine.submitted[-1].text.startswith(first)
        and '"name": "mcp__sums__add"' in engine.submitted[-1].text
    )


async def test_a_hosted_tool_search_shows_every_tool_and_calls_it_as_openai_does(sdk, engine):
    tools = [{"type": "tool_search"}, {**ADD, "defer_loading": True}]
    engine.reply = call_of("add", a=2)
    (call,) = (await sdk.responses.create(model="m", input="Hi", tools=tools)).output
    assert (call.namespace, call.name) == ("add", "add") and '"add"' in engine.submitted[0].text
    await sdk.responses.create(model="m", input=[call], tools=tools)
    assert engine.reply in engine.submitted[1].text


async def test_tools_can_be_changed_in_mid_conversation(http, engine):
    zebra = {"definition": {"type": "function", "name": "zebra"}}
    for change in ({"replace": [zebra]}, {"add": [zebra], "remove": [{"type": "function", "name": "add"}]}):
        items = [{"role": "user", "content": "Hi"}, {"type": "configuration_update", "tools": change}]
        await http.post("/v1/responses", json={"input": items, "tools": [ADD]})
        sent = engine.submitted[-1]
        assert sent.text.index('"add"') < sent.text.index("Hi") < sent.text.index('"zebra"')
        assert "zebra" in sent.sampling.grammar and '\\"add\\"' not in sent.sampling.grammar


async def test_included_reasoning_alone_brings_the_thought_back(sdk, engine):
    engine.reply = "<think>hmm</think>Four"
    first, _ = await both_ways(sdk, input="Hi", include=["reasoning.encrypted_content"], store=False)
    thought = {"type": "reasoning", "summary": [], "encrypted_content": first.output[0].encrypted_content}
    await sdk.responses.create(
        model="m", input=[thought, first.output[1], {"role": "user", "content": "So?"}]
    )
    assert "<think>hmm</think>Four" in engine.submitted[-1].text


@pytest.mark.parametrize("tokens_per_step", [1, 4])
async def test_logprobs_are_those_of_the_text(sdk, engine, tokens_per_step):
    engine.reply, engine.tokens_per_step = "<think>hmm</think>\n\nFour", tokens_per_step
    whole, events = await both_ways(sdk, input="Hi", include=["message.output_text.logprobs"], top_logprobs=2)
    scores = whole.output[1].content[0].logprobs
    assert [(score.token, len(score.top_logprobs)) for score in scores] == [(letter, 2) for letter in "Four"]
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(score.token for event in deltas for score in event.logprobs) == "Four"


async def test_an_overflow_has_the_code_that_codex_looks_for(http):
    body = {"input": "x" * MAX_MODEL_LEN}
    for stream in (False, True):
        reply = await http.post("/v1/responses", json={**body, "stream": stream})
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


async def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(sdk, engine):
    items = [{"role": "user", "content": "Question"}]
    for number in range(20):
        call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": f'{{"a": {number}}}'}
        items += [call, {"type": "function_call_output", "call_id": "c", "output": "x" * 500}]
    request = {"model": "m", "instructions": "Rules", "tools": [ADD], "truncation": "auto"}
    await sdk.responses.create(**request, input=items)
    (prompt,) = (each.text for each in engine.submitted)
    assert all(text in prompt for text in ("<|im_start|>tools", "Rules", "Question", '{"a": 19}'))
    assert 3 < prompt.count("<tool_call>") == prompt.count("x" * 500) < 8
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        await sdk.responses.create(**request, input="x" * MAX_MODEL_LEN)


async def test_only_an_image_that_the_user_has_just_sent_is_refused(sdk, engine):
    shown = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]}
    with pytest.raises(openai.BadRequestError, match="input_image"):
        await sdk.responses.create(model="m", input=[shown])
    await sdk.responses.create(model="m", input=[shown, {"role": "user", "content": "Never mind."}])
    assert "[An image was left out" in engine.submitted[0].text


async def test_a_request_that_offers_only_web_search_is_refused(http):
    reply = await http.post("/v1/responses", json={"input": "News?", "tools": [{"type": "web_search"}]})
    assert reply.status_code == 400 and "web_search" in reply.text
