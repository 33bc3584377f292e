"""Kimi's vocabulary against the tiktoken library, and added tokens against transformers."""

import base64
import json
import random

import httpx
import pytest

from moeserve.checkpoint.vocabulary import with_tokenizer_json
from moeserve.errors import StartupError
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.checkpoints import write_tokenizer
from tests.support.fake_rank import write_fake_model
from tests.support.server import running_server

tiktoken = pytest.importorskip("tiktoken")

# The publisher's, whole.
PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"aaabbAB  \n\r\t12.,'é\u0301\u00a0漢字。々のー🦉", "'S", "'ll"]


def random_text(rng, length):
    return "".join(rng.choices(PIECES, k=length))


def write_kimi(folder, size, code="tokenization_kimi", **added):
    """Random tokens in a random order are harder than trained ones: many can be split in several ways."""
    rng, tokens = random.Random(0), dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(tokens) < size:
        tokens[random_text(rng, 3).encode()[: rng.randint(2, 5)]] = None
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines))
    special = {"[EOS]": size + 1, "<|im_end|>": size + 2, "<think>": size + 22, **added}
    config = {
        "auto_map": {"AutoTokenizer": [f"{code}.TikTokenTokenizer", None]},
        "chat_template": "{{ messages[0].content }}<|im_end|>",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {i: {"content": t, "special": t == "[EOS]"} for t, i in special.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def test_texts_get_the_ids_that_tiktoken_gives(tmp_path, tmp_path_factory):
    oracle, rng = write_kimi(tmp_path, 3000), random.Random(1)
    tokenizer = Tokenizer(with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run")))
    for _ in range(1000):
        text = random_text(rng, 40) + rng.choice(["", "[EOS]", "<think>"]) + random_text(rng, 4)
        ids = tokenizer.encode(text, add_special_tokens=True)
        assert ids == oracle.encode(text, allowed_special="all")
        assert b"".join(tokenizer.token_bytes[token_id] for token_id in ids).decode() == text
    assert tokenizer.decode([3001, 3022, 3255], skip_special_tokens=True) == "<think>"


@pytest.mark.parametrize("code", ["tokenization_moonshot", "moonshotai/Kimi-K2-Instruct--tokenization_kimi"])
@pytest.mark.parametrize("first_own", [556, 558])
def test_a_fine_tunes_own_tokens_follow_the_reserved_ones(tmp_path, tmp_path_factory, code, first_own):
    oracle = write_kimi(tmp_path, 300, code, **{"<mine>": first_own, "<yours>": first_own + 1})
    tokenizer, text = (
        Tokenizer(with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run"))),
        "a<yours><mine>",
    )
    assert tokenizer.encode(text, False) == oracle.encode(text, allowed_special="all")


def test_a_marker_that_a_template_file_needs_must_have_an_id(tmp_path, tmp_path_factory):
    write_kimi(tmp_path, 300)
    (tmp_path / "chat_template.jinja").write_text("<|media_start|><|im_end|><|tool_call_begin|>")
    with pytest.raises(StartupError, match=r"tool_call_begin.*--tokenizer"):
        with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("tiktoken.model", "AA== 0", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("tiktoken.model", "AA== 0", "<!DOCTYPE html>", "line 1"),
        ("tiktoken.model", "AQ== 1\n", "", "missing"),
        ("tokenizer_config.json", '"322"', '"7"', "<think>"),
        ("tokenizer_config.json", '"322"', '"9000000000"', "<think>"),
        ("tokenizer_config.json", '"content"', '"text"', "added_tokens_decoder"),
        ("tokenizer_config.json", '"content": "<|im_end|>"', '"content": "<|other|>"', "im_end"),
        ("tokenizer_config.json", "tokenization_kimi", "tokenization_other", "no tokenizer.json"),
    ],
)
def test_what_cannot_be_read_stops_the_start(tmp_path, tmp_path_factory, name, old, new, words):
    write_kimi(tmp_path, 300)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    with pytest.raises(StartupError, match=words):
        Tokenizer(with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run")))


def test_such_a_checkpoint_is_served_with_grammars(tmp_path):
    model = write_fake_model(tmp_path)
    (model / "tokenizer.json").unlink()
    oracle = write_kimi(model, 300)
    (model / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "vocab_size": 556}))
    with running_server(model, fake=True) as server:
        request = {"prompt": "a漢字 AB's", "structured_outputs": {"regex": "a漢b"}, "return_token_ids": True}
        [choice] = httpx.post(f"{server.url}/v1/completions", json=request, timeout=120).json()["choices"]
    assert (choice["text"], choice["prompt_token_ids"]) == ("a漢b", oracle.encode(request["prompt"]))


def test_tokens_that_only_the_config_lists_are_added(tmp_path, tmp_path_factory):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, 320)
    assert with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run")) == tmp_path
    named = {
        "321": {"content": "<b>", "special": True, "lstrip": True},
        "320": {"content": "<a>", "special": False},
        "3": {"content": "<|im_end|>", "special": True},
    }
    config = json.loads((tmp_path / "tokenizer_config.json").read_text()) | {"added_tokens_decoder": named}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    oracle, text = AutoTokenizer.from_pretrained(tmp_path), "x <a> <b><|im_end|>"
    tokenizer = Tokenizer(with_tokenizer_json(tmp_path, tmp_path_factory.mktemp("run")))
    ids = tokenizer.encode(text, False)
    assert ids == oracle.encode(text, add_special_tokens=False) and ids[-3:] == [320, 321, 3]
    assert tokenizer.decode(ids, True) == oracle.decode(ids, skip_special_tokens=True)
