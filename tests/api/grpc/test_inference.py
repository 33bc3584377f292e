import json

import pytest

from moeserve.v1 import inference_pb2 as pb
from tests.support.scripted_api import EOS, MAX_MODEL_LEN, VOCAB_SIZE, encode, until

USER = {"role": "user", "content": "Hi"}
TOOL = {"name": "add", "parameters_json": '{"properties": {"b": {"type": "integer"}, "a": {}}}'}
CALL = '<tool_call>{"name": "add", "arguments": {"a": "%s"}}</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
async def test_a_broken_or_cut_call_is_text_and_is_accepted_as_history(server, stream):
    sound = CALL % ("x" * 200)
    for reply, max_tokens, calls in [
        (sound.replace('"}}', '", "b" = }'), 999, []),
        (sound.removesuffix('"}}</tool_call>'), 999, []),
        (sound, 180, []),
        (sound * 2, 400, [{"a": "x" * 200}]),
    ]:
        server.engine.reply = reply
        chat = {"messages": [USER], "tools": [TOOL]}
        request = pb.GenerateRequest(chat=chat, sampling={"max_tokens": max_tokens})
        if stream:
            pieces = [message.delta async for message in server.native.GenerateStream(request)]
        else:
            pieces = (await server.native.Generate(request)).choices
        text = "".join(piece.text for piece in pieces)
        arguments = [call.arguments_json for piece in pieces for call in piece.tool_calls]
        assert [*map(json.loads, filter(None, arguments))] == calls and "x" * 100 in text
        [finish] = [piece.finish.reason for piece in pieces if piece.HasField("finish")]
        assert finish == (pb.FINISH_REASON_STOP if max_tokens == 999 else pb.FINISH_REASON_LENGTH)

        broken = {"name": "add", "arguments_json": '{"a": "cut'}
        chat["messages"] += [{"role": "assistant", "content": text, "tool_calls": [broken]}, USER]
        await server.native.Generate(pb.GenerateRequest(chat=chat, sampling={"max_tokens": 1}))
        assert text in server.engine.submitted[-1].text


async def test_each_kind_of_input(server):
    for fields in ({"prompt": "Hi"}, {"token_ids": {"ids": encode("Hi")}}, {"chat": {"messages": [USER]}}):
        response = await server.native.Generate(pb.GenerateRequest(**fields))
        assert (response.model, response.choices[0].text) == ("m", "Hello.")
        assert response.choices[0].finish == pb.Finish(reason="FINISH_REASON_STOP")
    prompt, ids, chat = server.engine.submitted
    assert (prompt.text, ids.text) == ("Hi", "Hi")
    assert chat.text == "<|im_start|>user\nHi<|im_end|><|im_start|>assistant\n"
    assert (prompt.sampling.max_tokens, chat.sampling.max_tokens) == (16, MAX_MODEL_LEN - len(chat.prompt))


async def test_a_stream_joins_to_the_whole_reply(server):
    server.engine.reply = "<think>Sum 🦉.</think>On it.\n" + CALL % "1" + CALL % ("2" * 200)
    server.engine.cached_tokens = 3
    request = pb.GenerateRequest(
        chat={"messages": [USER], "tools": [TOOL]},
        sampling={"n": 2, "logprobs": 2, "prompt_logprobs": 0},
        return_token_ids=True,
    )
    whole = await server.native.Generate(request)
    *parts, last = [message async for message in server.native.GenerateStream(request)]

    tokens = [*encode(server.engine.reply), EOS]
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        deltas = [part.delta for part in parts if part.delta.index == choice.index]
        pieces = [piece for delta in deltas for piece in delta.tool_calls]
        assert "".join(delta.reasoning for delta in deltas) == choice.reasoning == "Sum 🦉."
        assert "".join(delta.text for delta in deltas) == choice.text == "On it."
        assert [token for delta in deltas for token in delta.token_ids] == choice.token_ids == tokens
        assert [row for delta in deltas for row in delta.logprobs] == choice.logprobs
        assert [row.chosen.token_id for row in choice.logprobs] == tokens
        assert [json.loads(call.arguments_json)["a"] for call in choice.tool_calls] == ["1", "2" * 200]
        for index, call in enumerate(choice.tool_calls):
            own = [piece for piece in pieces if piece.index == index]
            assert own[0].id and own[0].name == call.name == "add"
            assert "".join(piece.arguments_json for piece in own) == call.arguments_json
        assert deltas[-1].finish.reason == choice.finish.reason == pb.FINISH_REASON_TOOL_CALLS

    prompt_tokens = len(server.engine.submitted[0].prompt)
    assert (
        parts[0].prompt_logprobs == whole.prompt_logprobs and len(whole.prompt_logprobs) == prompt_tokens - 1
    )
    assert parts[0].id == last.id != "" and not last.HasField("delta")
    assert last.usage == whole.usage
    assert last.usage == pb.Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=2 * len(tokens),
        cached_tokens=3,
        reasoning_tokens=2 * 11,
    )
    assert (
        last.timings.queue_time_ms == 2
        and 0 < last.timings.time_to_first_token_ms < last.timings.total_time_ms
    )


async def test_fields_reach_the_engine(server):
    values = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "seed": 5, "max_tokens": 9}
    values |= {"presence_penalty": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "min_tokens": 1}
    sampling = {**values, "logit_bias": {4: 2.0}, "stop": ["lo"], "stop_token_ids": [9], "ignore_eos": True}
    request = pb.GenerateRequest(
        prompt="abc", sampling=sampling, priority=-2, cache_salt="s", truncate_prompt_tokens=2
    )
    call = server.native.Generate(request, metadata=[("x-request-id", "mine")])
    response = await call

    (sent,) = server.engine.submitted
    assert {name: getattr(sent.sampling, name) for name in values} == values
    assert (sent.sampling.logit_bias, sent.sampling.stop_token_ids) == ({4: 2.0}, (9,))
    assert (sent.text, sent.priority, sent.cache_salt) == ("bc", -2, "s")
    assert (response.choices[0].text, response.choices[0].finish.stop_string) == ("Hel", "lo")
    assert response.id == (await call.trailing_metadata())["x-request-id"] == "mine"


async def test_chat_fields_reach_the_prompt_and_the_grammar(server):
    server.engine.reply = "<think>hm</think>b"
    history = [
        USER,
        {
            "role": "assistant",
            "reasoning": "Why",
            "tool_calls": [{"name": "add", "arguments_json": '{"a":1}'}],
        },
        {"role": "tool", "content": "2"},
    ]
    chat = {"messages": history, "tools": [TOOL], "thinking_token_budget": 4, "include_reasoning": False}
    for extra in ({"tool_name": "add"}, {"tool_mode": "TOOL_MODE_NONE"}):
        request = pb.GenerateRequest(chat=chat | extra, structured_output={"choice": {"options": ["a", "b"]}})
        assert (await server.native.Generate(request)).choices[0].reasoning == ""
    named, free = server.engine.submitted
    assert TOOL["parameters_json"] in named.text  # the keys keep their order
    assert '<think>Why</think><tool_call>{"name": "add", "arguments": {"a": 1}}' in named.text
    assert "add" in named.sampling.grammar and "add" not in free.sampling.grammar
    assert free.sampling.thinking.budget == 4


async def test_tokens_and_model_info(server):
    assert (await server.native.Tokenize(pb.TokenizeRequest(prompt="é"))).token_ids == encode("é")
    chat = {"messages": [USER], "template_kwargs_json": '{"enable_thinking": false}'}
    token_ids = (await server.native.Tokenize(pb.TokenizeRequest(chat=chat))).token_ids
    text = (await server.native.Detokenize(pb.DetokenizeRequest(token_ids=token_ids))).text
    assert text.endswith("Hi<|im_end|><|im_start|>assistant\n<think></think>")
    info = await server.native.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.names, info.vocab_size, info.eos_token_ids) == (["m"], VOCAB_SIZE, [EOS])


BAD_REQUESTS = [
    ({}, "input"),
    ({"prompt": ""}, "prompt"),
    ({"prompt": "x" * MAX_MODEL_LEN}, "maximum context length"),
    ({"token_ids": {"ids": [7, VOCAB_SIZE]}}, "token id"),
    ({"prompt": "a", "sampling": {"top_p": float("nan")}}, "top_p"),
    ({"prompt": "a", "sampling": {"n": 0}}, "n must"),
    ({"prompt": "a", "sampling": {"stop": ["s"] * 65}}, "--max-stop-strings"),
    (
        {"prompt": "a", "structured_output": {"json_schema": '{"type": "integr"}'}},
        "structured_output.json_schema",
    ),
    ({"prompt": "a", "structured_output": {"grammar": "start: " + "🦉" * 9000}}, "structured_output.grammar"),
    ({"chat": {}}, "messages"),
    ({"chat": {"messages": [USER] * 16_385}}, "--max-messages"),
    ({"chat": {"messages": [{"role": "king"}]}}, "messages[0].role"),
    ({"chat": {"messages": [USER], "tool_mode": 9}}, "tool_mode"),
    (
        {"chat": {"messages": [USER], "tools": [{"name": "f", "parameters_json": "{"}]}},
        "tools[0].parameters_json",
    ),
    ({"chat": {"messages": [USER], "template_kwargs_json": "[" * 200}}, "--max-json-depth"),
]


async def test_bad_requests_name_their_field(server, refused):
    for fields, words in BAD_REQUESTS:
        for method in (server.native.Generate, server.native.GenerateStream):
            await refused(method(pb.GenerateRequest(**fields)), "INVALID_ARGUMENT", words)
    await refused(server.native.Generate(pb.GenerateRequest(model="other", prompt="a")), "NOT_FOUND", "other")
    assert not server.engine.submitted


async def test_a_full_queue_and_an_engine_fault(start, refused):
    server = await start(limits={"max_num_queued_reqs": 1})
    server.engine.moving.clear()
    first = server.native.Generate(pb.GenerateRequest(prompt="a"))
    await until(lambda: server.engine.running)
    await refused(server.native.Generate(pb.GenerateRequest(prompt="a")), "RESOURCE_EXHAUSTED")
    server.engine.fail_after = 2
    server.engine.moving.set()
    await refused(first, "INTERNAL", "not finite")


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
@pytest.mark.parametrize("ending", ["CANCELLED", "DEADLINE_EXCEEDED"])
async def test_leaving_frees_every_choice(server, method, ending):
    server.engine.moving.clear()
    request = pb.GenerateRequest(prompt="a", sampling={"n": 3})
    timeout = 0.25 if ending == "DEADLINE_EXCEEDED" else None
    while not server.engine.submitted:  # a loaded machine may miss the deadline before the request is queued
        call = getattr(server.native, method)(request, timeout=timeout)
        await until(lambda call=call: server.engine.submitted or call.done())
    if timeout is None:
        call.cancel()
    assert (await call.code()).name == ending
    await until(lambda: not server.engine.running)
