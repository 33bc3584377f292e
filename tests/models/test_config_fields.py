"""Every key of a config that changes the maths is honoured or refused."""

import json

import pytest

from moeserve.checkpoint.config import read_config
from moeserve.errors import StartupError
from moeserve.models.families import FAMILIES
from tests.models.test_deepseek_v3 import edit_config, largest_error
from tests.support.checkpoints import write_checkpoint

# Enough for every family's config class.
SIZES = {
    **dict.fromkeys(("vocab_size", "hidden_size", "max_position_embeddings", "intermediate_size"), 256),
    **dict.fromkeys(("moe_intermediate_size", "intermediate_size_mlp", "indexer_head_dim"), 128),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts", "indexer_budget"), 8),
    **dict.fromkeys(("num_hidden_layers", "indexer_n_heads", "indexer_compress_ratio"), 4),
    "num_experts_per_tok": 1,
    "kv_source_layer_ids": [],
    "index_source_layer_ids": [],
}
CHANGES = [
    {"hidden_act": "gelu"},
    {"attention_bias": True},
    {"use_sliding_window": True},
    {"sliding_window": 7},
    {"attention_chunk_size": 7},
    {"layer_types": ["sliding_attention"] * 4},
    {"scoring_func": "tanh"},
    {"topk_method": "group_limited_greedy"},
    {"routed_scaling_factor": 7.0},
    {"n_group": 2},
    {"swiglu_limit": 7.0},
    {"attention_multiplier": 7.0},
    {"logits_scaling": 7.0},
    {"final_logit_softcapping": 7.0},
    {"index_topk_freq": 7},
    {"rms_norm_eps": None},
    {"partial_rotary_factor": 0.125},
    {"rope_parameters": {"full_attention": {"rope_theta": 7e4}}},
    {"rope_scaling": {"type": "yarn", "factor": 2, "attn_factor": 7}},
]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_family_ignores_a_key(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": model_type}))
    config_class = FAMILIES[model_type].config_class
    plain = read_config(tmp_path).typed(config_class)
    for change in CHANGES:
        try:
            assert read_config(tmp_path, change).typed(config_class) != plain, change
        except StartupError as error:
            assert next(iter(change)).replace("scaling", "") in str(error).replace("scaling", ""), change


def test_llama4_has_chunks_unless_its_config_says_null(tmp_path):
    from transformers import AutoConfig

    config_class = FAMILIES["llama4"].config_class
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "llama4_text"}))
    expected = AutoConfig.for_model("llama4_text").attention_chunk_size
    assert read_config(tmp_path).typed(config_class).local_chunk(0) == expected
    edit_config(tmp_path, attention_chunk_size=None)
    assert read_config(tmp_path).typed(config_class).local_chunk(0) is None


def test_a_switch_that_is_null_is_off(tmp_path):
    checkpoint = write_checkpoint(tmp_path, "deepseek_v3", norm_topk_prob=None, rope_interleave=None)
    assert json.loads((tmp_path / "config.json").read_text())["norm_topk_prob"] is None
    assert largest_error(checkpoint) < 1e-3


@pytest.mark.parametrize("method", ["greedy", "group_limited_greedy"])
def test_v3_routes_as_v2_if_its_config_says_so(tmp_path, method):
    checkpoint = write_checkpoint(tmp_path, "deepseek_v2", topk_method=method, n_group=4, topk_group=1)
    edit_config(tmp_path, model_type="deepseek_v3", scoring_func="softmax")
    assert largest_error(checkpoint) < 1e-3
