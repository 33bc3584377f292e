import httpx
import pytest

import moeserve
from moeserve.config.model import DEFAULT_MODEL
from tests.support.scripted_api import MAX_MODEL_LEN, TEMPLATE, VOCAB_SIZE, encode, serving


async def test_models(sdk, http):
    (model,) = (await sdk.models.list()).data
    assert (model.id, model.root, model.max_model_len) == ("m", DEFAULT_MODEL, MAX_MODEL_LEN)
    for name, status in [("m", 200), (model.root, 200), ("other", 404)]:
        for path in ("/v1/completions", "/tokenize"):
            assert (await http.post(path, json={"model": name, "prompt": "Hi"})).status_code == status
        assert (await http.get(f"/v1/models/{name}")).status_code == status
    assert await sdk.models.retrieve("m") == model
    assert (await sdk.models.retrieve(model.root)).id == model.root


async def test_tokenize_and_back(http):
    text = "é<|im_end|>"
    reply = (await http.post("/tokenize", json={"prompt": text, "return_token_strs": True})).json()
    assert reply == {
        "tokens": encode(text),
        "count": 3,
        "max_model_len": MAX_MODEL_LEN,
        "token_strs": ["Ã", "©", "<|im_end|>"],
    }
    assert (await http.post("/detokenize", json=reply)).json() == {"prompt": text}
    for bad in (-1, VOCAB_SIZE):
        assert (await http.post("/detokenize", json={"tokens": [bad]})).json()["error"]["param"] == "tokens"


async def test_a_chat_tokenises_to_its_prompt(http, engine):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"function": {"name": "add"}}]}
    await http.post("/v1/chat/completions", json=chat)
    assert (await http.post("/tokenize", json=chat)).json()["tokens"] == engine.submitted[0].prompt


async def test_the_rest(http, engine):
    info = (await http.get("/tokenizer_info")).json()
    assert (info["eos_token"], info["chat_template"]) == ("<|im_end|>", TEMPLATE)
    assert (await http.get("/version")).json() == {"version": moeserve.__version__}
    assert (await http.post("/reset_prefix_cache")).status_code == 200 and engine.cache_resets == 1
    assert (await http.head("/metrics")).status_code == 200
    wrong = await http.get("/v1/completions")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")
    assert (await http.get("/nothing")).json()["error"]["code"] == 404


@pytest.mark.parametrize("seed", [None, 0])
async def test_requests_without_a_seed_repeat_after_a_restart_only_with_the_flag(seed):
    seeds = []
    for _ in range(2):
        async with serving(model={"seed": seed}) as server, httpx.AsyncClient(verify=False) as http:
            for _ in range(2):
                await http.post(f"{server.url}/v1/completions", json={"prompt": "Hi"})
            seeds += [each.sampling.seed for each in server.engine.submitted]
    assert len(set(seeds)) == (4 if seed is None else 2)
