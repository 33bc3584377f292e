import anthropic
import pytest

from tests.support.scripted_api import MAX_MODEL_LEN, serving

HI = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "input_schema": {"type": "object"}}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'


@pytest.mark.parametrize("tokens_per_step", [1, 999])
async def test_whole_and_streamed_agree(claude, engine, tokens_per_step):
    engine.reply, engine.tokens_per_step = f"<think>hmm</think>Sure.\n{CALL}\n{CALL}", tokens_per_step
    engine.cached_tokens = 16
    request = {"model": "m", "messages": HI, "tools": [ADD]}
    whole = await claude.messages.create(**request, max_tokens=500)
    async with claude.messages.stream(**request, max_tokens=500) as stream:
        streamed = await stream.get_final_message()
    counted = await claude.messages.count_tokens(**request)
    assert counted.input_tokens == len(engine.submitted[0].prompt)
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("hmm", "Sure.", "tool_use")
        assert [(call.name, call.input) for call in calls] == [("add", {"a": 2})] * 2
        assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (
            counted.input_tokens - 16,
            16,
        )
    assert streamed.usage.output_tokens == whole.usage.output_tokens > 0


async def test_stop_reasons(claude):
    for options, expected in [
        ({"max_tokens": 99}, ("end_turn", None, "Hello.")),
        ({"max_tokens": 2}, ("max_tokens", None, "He")),
        ({"max_tokens": 99, "stop_sequences": ["lo"]}, ("stop_sequence", "lo", "Hel")),
    ]:
        message = await claude.messages.create(model="m", messages=HI, **options)
        assert (message.stop_reason, message.stop_sequence, message.content[0].text) == expected


async def test_an_agents_history_keeps_its_prefix(http, engine):
    def request(nonce, *later):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: {nonce}"},
            {"type": "text", "text": "Work."},
        ]
        return {"max_tokens": 9, "system": system, "messages": [*HI, *later], "tools": [ADD]}

    used = [
        {"type": "thinking", "thinking": "so"},
        {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 2}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "7"}]}]
    later = [
        {"role": "assistant", "content": used},
        {"role": "user", "content": result},
        {"role": "system", "content": "Hurry."},
    ]
    await http.post("/v1/messages?beta=true", json=request(1))
    await http.post("/v1/messages?beta=true", json=request(2, *later))
    first, second = (each.text for each in engine.submitted)
    assert second == first + (
        '<think>so</think><tool_call>{"name": "add", "arguments": {"a": 2}}</tool_call><|im_end|>'
        "<|im_start|>tool\n7<|im_end|><|im_start|>system\nHurry.<|im_end|><|im_start|>assistant\n"
    )


async def test_thinking_switches_and_prefill(claude, engine):
    await claude.messages.create(model="m", messages=HI, max_tokens=9, thinking={"type": "disabled"})
    budgeted = {"type": "enabled", "budget_tokens": 1024}
    await claude.messages.create(model="m", messages=HI, max_tokens=2000, thinking=budgeted)
    await claude.messages.create(
        model="m", messages=[*HI, {"role": "assistant", "content": "{"}], max_tokens=9
    )
    off, on, prefilled = engine.submitted
    assert off.text.endswith("<think></think>")
    assert on.sampling.thinking.budget == 1024
    assert prefilled.text.endswith("assistant\n{")


async def test_errors_have_anthropics_form(claude, engine):
    image = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}]
    with pytest.raises(anthropic.BadRequestError, match="only text") as refusal:
        await claude.messages.create(model="m", messages=[{"role": "user", "content": image}], max_tokens=9)
    assert refusal.value.body["error"]["type"] == "invalid_request_error"
    engine.fail_after = 2
    with pytest.raises(anthropic.APIStatusError, match="not finite"):
        async with claude.messages.stream(model="m", messages=HI, max_tokens=9) as stream:
            await stream.until_done()


def tool_round(*content):
    used = {"type": "tool_use", "id": "c", "name": "add", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": list(content)}
    return [*HI, {"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]


async def test_a_deferred_tool_is_described_where_a_search_finds_it(claude, engine):
    tools = [ADD, {"name": "tides", "input_schema": {"title": "Port"}, "defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "tides"}
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    for messages, offered in [(HI, tools), (tool_round(reference, reference), tools), (HI, [*tools, hosted])]:
        await claude.messages.create(model="m", messages=messages, tools=offered, max_tokens=9)
    before, after, unsearched = (each.text for each in engine.submitted)
    assert "tides" not in before and after.startswith(before)
    assert after.count("Port") == unsearched.count("Port") == 1


async def test_tools_can_be_added_and_removed_in_mid_conversation(http, engine):
    definition = {"type": "tool_definition", "definition": {"name": "tides", "input_schema": {}}}
    changes = [
        {"type": "tool_addition", "tool": definition},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "add"}},
    ]
    for messages in (HI, [*HI, {"role": "system", "content": changes}]):
        await http.post("/v1/messages", json={"messages": messages, "tools": [ADD], "max_tokens": 9})
    before, after = engine.submitted
    assert after.text.startswith(before.text.removesuffix("assistant\n")) and '"tides"' in after.text
    assert "tides" in after.sampling.grammar and '\\"add\\"' not in after.sampling.grammar


async def test_a_tools_image_becomes_a_note_and_its_documents_are_read(claude, engine):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Tides"}}
    await claude.messages.create(model="m", messages=tool_round(image, document), max_tokens=9)
    note = "[An image was left out here, because this model reads only text.]"
    assert f"tool\n{note}\nTides<|im_end|>" in engine.submitted[0].text


async def test_a_compaction_stands_for_what_came_before(http, engine):
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    later = {"role": "user", "content": "Go"}
    await http.post("/v1/messages", json={"messages": [*HI, compacted, later], "max_tokens": 9})
    assert engine.submitted[0].text.startswith("<|im_start|>user\nSo far.<|im_end|>")


async def test_omitted_thinking_comes_back_through_its_signature(claude, engine):
    engine.reply = "<think>hmm é</think>Four"
    request = {"model": "m", "max_tokens": 99, "thinking": {"type": "adaptive", "display": "omitted"}}
    whole = await claude.messages.create(**request, messages=HI)
    async with claude.messages.stream(**request, messages=HI) as stream:
        streamed = await stream.get_final_message()
    assert whole.content[0] == streamed.content[0] and whole.content[0].thinking == ""
    history = [*HI, {"role": "assistant", "content": whole.content}, *HI]
    await claude.messages.create(**request, messages=history)
    assert "<think>hmm é</think>Four" in engine.submitted[-1].text


async def test_earlier_thinking_can_be_cleared(http, engine):
    turns = [{"role": "assistant", "content": [{"type": "thinking", "thinking": f"<{n}>"}]} for n in "12"]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    body = {"messages": [*HI, turns[0], *HI, turns[1], *HI], "context_management": {"edits": [edit]}}
    await http.post("/v1/messages", json={**body, "max_tokens": 9})
    assert "<1>" not in engine.submitted[0].text and "<2>" in engine.submitted[0].text


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "True "),
        ({"thinking": {"type": "between_tools"}}, "False "),
        ({"output_config": {"effort": "low"}}, " low"),
        ({"messages": [*HI, {"role": "system", "output_config": {"effort": "max"}}]}, " max"),
    ],
)
async def test_no_effort_is_invented_or_lost(fields, expected):
    async with serving(chat={"chat_template": "{{ enable_thinking }} {{ reasoning_effort }}"}) as server:
        async with anthropic.AsyncAnthropic(base_url=server.url, api_key="none") as claude:
            await claude.messages.create(model="m", messages=HI, max_tokens=9, extra_body=fields)
        assert server.engine.submitted[0].text == expected


async def test_a_reply_may_be_cut_at_the_end_of_the_context(claude):
    def ask(length):
        messages = [{"role": "user", "content": "x" * length}]
        return claude.messages.create(model="m", messages=messages, max_tokens=8000)

    assert (await ask(1)).stop_reason == "end_turn"
    assert (await ask(MAX_MODEL_LEN - 20)).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 4096 maximum"):
        await ask(MAX_MODEL_LEN)
