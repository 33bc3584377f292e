import json

import pytest

from moeserve.checkpoint.config import read_config
from moeserve.checkpoint.quantization import BLOCK_FP8, DENSE, MXFP4, NVFP4, ROW_FP8, read_quantization
from moeserve.errors import StartupError

PLAIN = {"model_type": "qwen3_moe", "vocab_size": 9, "max_position_embeddings": 100}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 50}


@pytest.fixture
def read(tmp_path):
    def write_and_read(config, overrides=None, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
        return read_config(tmp_path, overrides)

    return write_and_read


@pytest.mark.parametrize(
    "config",
    [
        PLAIN | {"num_experts": 8, "rope_parameters": YARN | {"rope_theta": 5e5}},
        PLAIN | {"num_local_experts": 8, "rope_theta": 5e5, "rope_scaling": YARN, "q_lora_rank": None},
        PLAIN
        | {"n_routed_experts": 8, "rope_theta": 5e5}
        | {"rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 50}},
        {
            "model_type": "outer",
            "text_config": PLAIN
            | {"model_type": "qwen3_moe_text", "num_experts": 8, "rope_theta": 5e5, "rope_scaling": YARN},
        },
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spellings_come_to_one(read, config, encoding):
    result = read(config, encoding=encoding)
    expected = PLAIN | {"num_experts": 8, "rope_parameters": YARN | {"rope_theta": 5e5}}
    assert result.values | {"model_type": result.model_type} == expected


@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_theta": 7}, YARN | {"rope_theta": 7}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5}),
        (
            {"text_config": {"rope_scaling": {"type": "yarn", "factor": 2}}},
            {"rope_type": "yarn", "rope_theta": 5, "factor": 2, "original_max_position_embeddings": 100},
        ),
    ],
)
def test_overrides_win_in_any_spelling(read, overrides, rope):
    config = PLAIN | {"rope_parameters": YARN | {"rope_theta": 5}}
    assert read(config, overrides).values["rope_parameters"] == rope


def test_context_lengths(read):
    assert read(PLAIN).context_length(None) == 100
    stretched = read(PLAIN | {"rope_scaling": YARN})
    assert [stretched.context_length(wanted) for wanted in (None, -1, 150)] == [200, 200, 150]
    with pytest.raises(StartupError, match="--max-model-len 201"):
        stretched.context_length(201)
    vast = read(PLAIN | {"max_position_embeddings": 10**7})
    assert [vast.context_length(wanted) for wanted in (None, -1, 2 * 10**6)] == [2**20, 10**7, 2 * 10**6]


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "no config"), ("{", "JSON"), ("[]", "object"), ("{}", "type")]
)
def test_a_bad_file(tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(StartupError, match=cause):
        read_config(tmp_path)


def quantization(side_file=None, **declared):
    return read_quantization(
        {"quantization_config": declared}, {"quantization": side_file} if side_file else {}
    )


def test_ignore_lists_match_whole_names():
    scheme = quantization(
        {"quant_algo": "fp8", "exclude_modules": ["a.0.mlp.gate", "a.61*", "*.attn.*"]}
    ).schemes()
    assert [scheme(name) for name in ("a.0.mlp.gate", "a.61.x.y", "a.1.attn.wkv")] == [DENSE] * 3
    assert [scheme(name) for name in ("a.0.mlp.gate_proj", "a.6.x", "a.1.self_attn.q")] == [ROW_FP8] * 3


def test_a_repack_mixes_modelopt_experts_with_native_formats():
    scheme = quantization(
        {
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {"layers.1.ffn.experts": {"quant_algo": "W4A16_NVFP4"}},
        },
        quant_method="fp8",
        weight_block_size=[128, 128],
        expert_dtype="fp4",
    ).schemes()
    modules = (
        "layers.1.ffn.experts.0.w1",
        "mtp.0.ffn.experts.0.w1",
        "layers.1.ffn.shared_experts.w1",
        "head",
    )
    assert [scheme(name) for name in modules] == [NVFP4, MXFP4, BLOCK_FP8, DENSE]


@pytest.mark.parametrize("flag", [None, "modelopt", "modelopt_fp4", "NVFP4"])
def test_a_flag_that_names_the_checkpoints_own_format_changes_nothing(flag):
    published = quantization({"quant_algo": "NVFP4"})
    assert published.with_flag(flag) == published


@pytest.mark.parametrize(
    ("side_file", "flag", "cause"),
    [
        ({"quant_algo": "NVFP4"}, "fp8", "already quantised"),
        ({"quant_algo": "NVFP4"}, "compressed-tensors", "already quantised"),
        (None, "modelopt_fp4", "not quantised"),
        (None, "awq", "not supported"),
    ],
)
def test_a_flag_that_does_not_fit(side_file, flag, cause):
    with pytest.raises(StartupError, match=f"{flag} .*{cause}"):
        quantization(side_file).with_flag(flag)
