"""Bad input gets a 400 that names its field, and nothing of it reaches the engine."""

import json

import httpx
import pytest

from moeserve.config.api import Limits
from tests.support.scripted_api import MAX_MODEL_LEN, serving
from tests.support.scripted_api import VOCAB_SIZE as V

HI = [{"role": "user", "content": "Hi"}]
ROUTES = {"/v1/completions": {"prompt": "Hi"}, "/v1/chat/completions": {"messages": HI}}
FLOATS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
HUGE = 10**30

ANYWHERE = [
    *((field, bad) for field in FLOATS for bad in (float("nan"), float("inf"), "nan", -1e300, 1e300, [1])),
    *((field, HUGE) for field in ("n", "min_tokens", "priority", "prompt_logprobs", "thinking_token_budget")),
    *((field, -2) for field in ("n", "max_tokens", "min_tokens", "top_k", "prompt_logprobs")),
    *((field, 0) for field in ("n", "max_tokens", "repetition_penalty", "truncate_prompt_tokens")),
    *(("stop_token_ids", [7, bad]) for bad in (V, -4, HUGE)),
    *(("logit_bias", bad) for bad in ({str(V): 1}, {"-4": 1}, {"word": 1}, {"7": "inf"})),
    ("max_tokens", 1.5),
    ("min_tokens", MAX_MODEL_LEN),
    ("stop", [7]),
    ("cache_salt", ""),
    ("best_of", 3),
    ("use_beam_search", True),
    ("bad_words", ["a"]),
    ("allowed_token_ids", [7]),
    ("guided_regex", "([a-z"),
    ("guided_json", {"type": "integr"}),
    ("guided_json", {"type": "string", "pattern": "([a-z"}),
    ("guided_choice", []),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"json": {}, "disable_additional_properties": True}),
    ("structured_outputs", {"json": {}, "whitespace_pattern": "("}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "yaml"}),
]
COMPLETIONS = [
    *(
        ("prompt", bad)
        for bad in ([7, V + 3], [7, -4], [[7], [HUGE]], ["hello", ""], [7, "a"], [[]], [], "", None)
    ),
    ("logprobs", -1),
    ("suffix", "end"),
]
CHAT = [
    ("messages", []),
    ("messages", [{"role": "robot", "content": "Hi"}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    ("messages", [{"role": "user", "content": [{"type": "text"}]}]),
    ("top_logprobs", 2),
    ("tools", [{"type": "retrieval"}]),
    ("tool_choice", "required"),
    ("chat_template", "{{ 1 }}"),
    ("functions", [{"name": "add"}]),
]


async def post(http, path, **fields):
    return await http.post(path, content=json.dumps(ROUTES.get(path, {}) | fields))


@pytest.mark.parametrize(("path", "own"), [("/v1/completions", COMPLETIONS), ("/v1/chat/completions", CHAT)])
async def test_bad_fields(http, engine, path, own):
    for field, value in ANYWHERE + own:
        reply = await post(http, path, stream=True, **{field: value})
        assert reply.status_code == 400, (field, value)
        error = reply.json()["error"]
        assert (error["param"], error["code"]) == (field, 400) and field in error["message"], value
    assert not engine.submitted
    assert (await post(http, path, n=256, max_tokens=1)).status_code == 200


async def test_extreme_values_are_made_safe(http, engine):
    for fields in ({"temperature": 3e-9}, {"top_p": 1e-300}, {"top_p": 0}):
        await post(http, "/v1/completions", **fields)
        assert engine.submitted[-1].sampling.temperature == 0
    for seed in (HUGE, -HUGE, 2**63 - 1, -1):
        await post(http, "/v1/completions", seed=seed, n=2, top_k=HUGE, max_tokens=2.0)
        assert 0 <= engine.submitted[-1].sampling.seed < 2**63 and engine.submitted[-1].sampling.top_k == 0
    assert len(engine.submitted) == 11


async def test_bodies_that_are_not_requests(http):
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": 1e999}',
    ):
        assert (await http.post("/v1/completions", content=body)).status_code == 400, body
    assert (await http.post("/v1/completions", content=b'\xef\xbb\xbf{"prompt": "Hi"}')).status_code == 200


async def test_the_context_is_checked_before_a_stream_starts(http):
    fits = {"prompt": [7] * (MAX_MODEL_LEN - 2), "stream": True}
    assert (await post(http, "/v1/completions", **fits, max_tokens=2)).status_code == 200
    for reply in [
        await post(http, "/v1/completions", **fits, max_tokens=3),
        await post(http, "/v1/completions", max_tokens=HUGE),
        await post(http, "/v1/completions", prompt="word " * 2_000_000),
        await post(http, "/v1/chat/completions", messages=[{"role": "user", "content": "x" * MAX_MODEL_LEN}]),
    ]:
        assert reply.status_code == 400 and "This model's maximum context length is 4096" in reply.text


def nested(levels):
    return [nested(levels - 1)] if levels > 1 else []


def tools(count):
    return [{"function": {"name": f"f{i}"}} for i in range(count)]


SHORT = {"max_tokens": 1, "truncate_prompt_tokens": 8}
LIMITS = [
    ("max_json_depth", "/v1/completions", lambda n: {"unknown": nested(n - 1)}),
    ("max_json_items", "/detokenize", lambda n: {"tokens": [], "unknown": [""] * (n - 5)}),
    ("max_messages", "/v1/chat/completions", lambda n: {"messages": HI * n, **SHORT}),
    ("max_tools", "/v1/chat/completions", lambda n: {"tools": tools(n), **SHORT}),
    ("max_stop_strings", "/v1/completions", lambda n: {"stop": ["x"] * n}),
    ("max_stop_string_bytes", "/v1/completions", lambda n: {"stop": "é" + "x" * (n - 2)}),
    ("max_listed_tokens", "/v1/completions", lambda n: {"stop_token_ids": [7] * n}),
    ("max_n", "/v1/completions", lambda n: {"n": n, **SHORT}),
    ("max_prompts", "/v1/completions", lambda n: {"prompt": [[7]] * n, **SHORT}),
    ("max_choices", "/v1/completions", lambda n: {"prompt": [[7]] * 64, "n": -(-n // 64), **SHORT}),
    ("max_logprobs", "/v1/completions", lambda n: {"logprobs": n}),
    ("max_logprobs", "/v1/chat/completions", lambda n: {"logprobs": True, "top_logprobs": n}),
]


async def test_each_limit_and_one_past_it(http):
    for name, path, fields in LIMITS:
        limit = getattr(Limits(), name)
        assert (await post(http, path, **fields(limit))).status_code == 200, name
        past = await post(http, path, **fields(limit + 1))
        assert past.status_code == 400 and "--" + name.replace("_", "-") in past.text, name


async def test_limits_that_are_too_large_to_reach_cheaply():
    limits = {
        "max_request_bytes": 100,
        "max_prompt_logprobs": 6,
        "max_tokenize_chars": 3,
        "max_reply_bytes": 2000,
        "max_total_grammar_bytes": 1000,
    }
    async with serving(limits=limits) as server, httpx.AsyncClient(base_url=server.url) as http:
        for path, within, past, flag in [
            ("/v1/completions", {"prompt_logprobs": 2}, {"prompt_logprobs": 3}, "--max-prompt-logprobs"),
            ("/v1/completions", {}, {"max_tokens": 999, "ignore_eos": True}, "--max-reply-bytes"),
            ("/v1/completions", {"regex": "H"}, {"regex": "H", "n": 99}, "--max-total-grammar-bytes"),
            ("/tokenize", {"prompt": "abc"}, {"prompt": "abcd"}, "--max-tokenize-chars"),
            ("/detokenize", {"tokens": [7] * 3}, {"tokens": [7] * 4}, "--max-tokenize-chars"),
        ]:
            assert (await post(http, path, **within)).status_code == 200
            assert flag in (await post(http, path, **past)).json()["error"]["message"]

        async def without_a_length(size):
            yield b'{"prompt": "Hi"}'.ljust(size)

        for size, status in ((100, 200), (101, 413)):
            for content in (b'{"prompt": "Hi"}'.ljust(size), without_a_length(size)):
                assert (await http.post("/v1/completions", content=content)).status_code == status


async def test_tools_that_may_not_be_called_leave_the_length_controls_working(http):
    fields = {"tools": tools(1), "tool_choice": "none", "min_tokens": 2, "ignore_eos": True, "max_tokens": 20}
    assert (await post(http, "/v1/chat/completions", **fields)).json()["usage"]["completion_tokens"] == 20
