import openai
import pydantic
import pytest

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


async def test_stored_state_is_refused(sdk):
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        await sdk.responses.create(model="m", input="Hi", previous_response_id="resp_1")


async def test_a_failure_ends_the_stream_with_its_event(sdk, engine):
    engine.fail_after = 2
    *_, last = [event async for event in await sdk.responses.create(model="m", input="Hi", stream=True)]
    assert (last.type, last.response.error.message) == ("response.failed", "The logits are not finite.")
