import json

import msgspec
import pytest
from tokenizers.processors import ByteLevel, TemplateProcessing

from moeserve.config import Settings
from moeserve.errors import StartupError
from moeserve.frontend.request import GenerationRequest, Sampling
from moeserve.frontend.served_model import load_model_text
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.scripted_api import EOS, byte_tokenizer, serving, write_text_files


def load(folder, **chat):
    return load_model_text(msgspec.convert({"chat": chat}, Settings), folder, folder)


async def test_unset_values_come_from_the_checkpoint():
    published = {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.95,
        "max_new_tokens": 50,
        "eos_token_id": [3, 999],
    }
    async with serving(generation_config=published) as server:
        for sampling in (Sampling(), Sampling(temperature=1, top_k=-1, max_tokens=60)):
            request = GenerationRequest(request_id="r", prompts=["Hi"], sampling=sampling)
            (await server.frontend.generate(request)).close()
    sent = [each.sampling for each in server.engine.submitted]
    assert [(s.temperature, s.top_k, s.top_p, s.max_tokens) for s in sent] == [
        (0.6, 20, 0.95, 50),
        (1, 0, 0.95, 60),
    ]
    assert sent[0].stop_token_ids == (3, EOS)


def test_the_defaults_can_be_replaced(tmp_path):
    write_text_files(tmp_path, temperature=0.6, top_k=20, eos_token_id=3)
    assert load(tmp_path, override_generation_config={"top_k": 5}).defaults == {
        "temperature": 0.6,
        "top_k": 5,
    }
    plain = load(tmp_path, generation_config="vllm")
    assert (plain.defaults, plain.eos_token_ids) == ({}, (3, EOS))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("generation_config.json", '{"top_p": 7}', "top_p"),
        ("generation_config.json", '{"temperature": "warm"}', "temperature"),
        ("generation_config.json", '{"eos_token_id": "</s>"}', "eos_token_id"),
        ("generation_config.json", "{", "generation_config.json"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "tokenizer.json is damaged"),
        ("tokenizer.json", None, "--tokenizer"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    path = write_text_files(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tokenizer_as_training_and_editors_leave_it(tmp_path, encoding):
    backend = byte_tokenizer()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    (tmp_path / "tokenizer.json").write_text(backend.to_str(), encoding)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": {"content": "<|im_end|>"}}), encoding
    )
    tokenizer = Tokenizer(tmp_path)
    assert (len(tokenizer.encode("abcd", True)), tokenizer.eos_token) == (4, "<|im_end|>")


@pytest.mark.parametrize("in_tokenizer_json", [False, True])
@pytest.mark.parametrize("add_bos_token", [False, True])
def test_a_prompt_starts_with_one_bos_if_either_file_asks(tmp_path, in_tokenizer_json, add_bos_token):
    backend, token = byte_tokenizer(), "<|im_start|>"
    bos, text = backend.token_to_id(token), backend.encode("ab").ids
    with_bos = TemplateProcessing(f"{token} $A", special_tokens=[(token, bos)])
    backend.post_processor = with_bos if in_tokenizer_json else ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": {"content": token}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": add_bos_token}))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("ab", True) == [bos] * (in_tokenizer_json or add_bos_token) + text
    assert tokenizer.encode("ab", False) == text
