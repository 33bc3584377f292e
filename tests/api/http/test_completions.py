import json

import openai
import pytest

from tests.support.scripted_api import EOS, VOCAB_SIZE, encode

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # how the SDK sees this route


async def post(http, **body):
    reply = await http.post("/v1/completions", json={"prompt": "Hi", **body})
    assert reply.status_code == 200, reply.text
    return reply.json()


async def events(http, **body):
    reply = await http.post("/v1/completions", json={"prompt": "Hi", "stream": True, **body})
    assert reply.headers["content-type"] == "text/event-stream"
    *frames, done, after = reply.text.split("\n\n")
    assert (done, after) == ("data: [DONE]", "")
    return [json.loads(frame.removeprefix("data: ")) for frame in frames]


async def test_whole_reply(sdk, engine):
    engine.cached_tokens = 2
    reply = await sdk.completions.create(model="m", prompt="Hi!")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("Hello.", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (3, 7, 10)
    assert reply.usage.prompt_tokens_details.cached_tokens == 2
    assert engine.submitted[0].sampling.max_tokens == 16


async def test_the_four_prompt_forms_and_n(http, engine):
    for prompt, expected in [
        ("ab", ["ab"]),
        (["ab", "c"], ["ab", "c"]),
        (encode("ab"), ["ab"]),
        ([encode("ab"), encode("c")], ["ab", "c"]),
    ]:
        engine.submitted.clear()
        reply = await post(http, prompt=prompt, n=2, echo=True, seed=7)
        assert [choice["index"] for choice in reply["choices"]] == list(range(2 * len(expected)))
        assert [choice["text"] for choice in reply["choices"]] == [
            p + "Hello." for p in expected for _ in "12"
        ]
        assert reply["usage"]["prompt_tokens"] == len("".join(expected))
        assert [each.sampling.seed for each in engine.submitted] == [7, 8] * len(expected)


async def test_a_stream_has_a_chunk_for_each_token_and_usage_in_one_of_its_own(http):
    *chunks, last = await events(http, max_tokens=5, stream_options={"include_usage": True})
    assert [chunk["choices"][0]["text"] for chunk in chunks] == list("Hello")
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4 + ["length"]
    assert not any(chunk.get("usage") for chunk in chunks)
    assert {chunk["object"] for chunk in [*chunks, last]} == {"text_completion"}
    assert last["choices"] == [] and last["usage"]["completion_tokens"] == 5
    assert last["metrics"]["queue_time_ms"] == 2


async def test_continuous_usage(http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await events(http, max_tokens=3, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


async def test_ignore_eos_runs_to_the_limit(http):
    reply = await post(http, ignore_eos=True, max_tokens=9)
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("Hello.He", "length")
    reply = await post(http, ignore_eos=True, max_tokens=9, skip_special_tokens=False)
    assert reply["choices"][0]["text"] == "Hello.<|im_end|>He"


@pytest.mark.parametrize("tokens_per_step", [1, 4])
async def test_stops(http, engine, tokens_per_step):
    engine.reply, engine.tokens_per_step = "ab END ab END! tail", tokens_per_step
    for options, text, reason, tokens in [
        ({"stop": "END!"}, "ab END ab ", "END!", 14),
        ({"stop": ["", "END!"], "include_stop_str_in_output": True}, "ab END ab END!", "END!", 14),
        ({"stop": "END!", "max_tokens": 6}, "ab END", None, 6),
        ({"stop": "b", "min_tokens": 2}, "ab END a", "b", 9),
        ({"stop_token_ids": encode("E")}, "ab ", encode("E")[0], 4),
    ]:
        reply = await post(http, **{"max_tokens": 99, **options})
        assert (reply["choices"][0]["text"], reply["choices"][0].get("stop_reason")) == (text, reason)
        assert reply["usage"]["completion_tokens"] == tokens
        chunks = await events(http, **{"max_tokens": 99, **options})
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text


async def test_characters_split_over_tokens(http, engine):
    engine.reply = "𠮷🦉"
    assert [chunk["choices"][0]["text"] for chunk in await events(http)] == [
        *[""] * 3,
        "𠮷",
        *[""] * 3,
        "🦉",
        "",
    ]
    assert (await post(http, max_tokens=6))["choices"][0]["text"] == "𠮷\ufffd"


async def test_an_id_with_no_text_decodes_to_nothing(http, engine):
    engine.reply = [VOCAB_SIZE - 1, *encode("a")]
    choice = (await post(http, logprobs=2, return_token_ids=True))["choices"][0]
    assert choice["text"] == "a"
    assert choice["token_ids"] == [*engine.reply, EOS] and choice["prompt_token_ids"] == encode("Hi")
    assert choice["logprobs"]["top_logprobs"][:2] == [{"": -0.25}, {"a": -0.25, "": -1.0}]


async def test_scoring_as_evaluators_do(http, engine):
    engine.reply = ""
    reply = await post(http, prompt=[encode("abc")], echo=True, logprobs=1, max_tokens=1)
    assert reply["choices"][0]["logprobs"] == {
        "tokens": ["a", "b", "c", "<|im_end|>"],
        "token_logprobs": [None, -0.25, -0.25, -0.25],
        "top_logprobs": [None, {"b": -0.25}, {"c": -0.25}, {"<|im_end|>": -0.25}],
        "text_offset": [0, 1, 2, 3],
    }
    reply = await post(http, prompt="ab", echo=True, logprobs=0, max_tokens=0)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None, -0.25]
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("ab", 0)


async def test_a_long_prompt_is_scored_at_every_position(http):
    reply = await post(http, prompt="a" * 3000, echo=True, logprobs=5, max_tokens=1)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == [None] + [-0.25] * 3000


async def test_prompt_logprobs_in_vllms_form(http):
    rows = (await post(http, prompt="ab", prompt_logprobs=2))["choices"][0]["prompt_logprobs"]
    assert rows == [
        None,
        {
            str(encode("b")[0]): {"logprob": -0.25, "rank": 1, "decoded_token": "b"},
            str(VOCAB_SIZE - 1): {"logprob": -1.0, "rank": 2, "decoded_token": ""},
        },
    ]


async def test_fields_reach_the_engine(http, engine):
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "min_p": 0.1,
        "presence_penalty": 1.0,
        "frequency_penalty": -1.0,
    }
    fields |= {"repetition_penalty": 1.2, "min_tokens": 2, "max_tokens": 9, "seed": 3}
    await post(http, **fields, logit_bias={"5": 900}, priority=-4, cache_salt="blue", made_up_field=[1])
    (sent,) = engine.submitted
    assert {name: getattr(sent.sampling, name) for name in fields} == fields
    assert (sent.sampling.logit_bias, sent.priority, sent.cache_salt) == ({5: 100}, -4, "blue")


async def test_null_is_absent(http, engine):
    schema = (await http.get("/openapi.json")).json()["components"]["schemas"]["CompletionRequest"]
    await post(http, seed=1)
    await post(http, **dict.fromkeys(schema["properties"]) | {"prompt": "Hi", "seed": 1})
    assert engine.submitted[0] == engine.submitted[1]


async def test_truncation_keeps_the_end(http, engine):
    await post(http, prompt="x" * 200_000 + "end", truncate_prompt_tokens=4)
    await post(http, prompt="x" * 200_000 + "end", truncate_prompt_tokens=-1, max_tokens=96)
    assert [each.text for each in engine.submitted] == ["xend", "x" * 3997 + "end"]


async def test_an_engine_error_ends_a_stream_with_an_error_event(server, engine):
    engine.fail_after = 2
    texts = []
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        with pytest.raises(openai.APIError, match="not finite"):
            async for chunk in await sdk.completions.create(model="m", prompt="Hi", stream=True):
                texts.append(chunk.choices[0].text)
        assert texts == ["H", "e"]
        with pytest.raises(openai.InternalServerError, match="not finite"):
            await sdk.completions.create(model="m", prompt="Hi", n=3)
