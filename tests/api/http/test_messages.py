import anthropic
import pytest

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
        "<|im_start|>tool\n7<|im_end|><|im_start|>user\nHurry.<|im_end|><|im_start|>assistant\n"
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
