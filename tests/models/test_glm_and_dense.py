"""GLM-5, dense Qwen, and text models inside multimodal checkpoints, against transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from tests.models.test_deepseek_v3 import edit_config, largest_error
from tests.support.checkpoints import load_exact, write_checkpoint
from tests.support.deepseek import V32, assert_engine_matches, write_published_v4
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS, HYBRID, MROPE, QWEN4, publish_with_vision, read_tensors
from tests.support.runners import greedy, random_prompt, runner_for

GLM = V32 | {
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "full", "shared"],
    "qk_nope_head_dim": 48,
    "v_head_dim": 64,
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
DENSE_HYBRID = {k: v for k, v in (HYBRID | MROPE).items() if not re.search("expert|moe", k)}
DENSE = {
    "qwen3": {"num_key_value_heads": 2, "head_dim": 64},
    "qwen3_5_text": DENSE_HYBRID,
    "qwen4_text": DENSE_HYBRID | {k: v for k, v in QWEN4.items() if re.match("hc_|indexer_", k)},
}


def write_dense(folder, family, format):
    return write_checkpoint(folder, family, format, intermediate_size=256, **DENSE[family])


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("glm"), "glm_moe_dsa", "fp8", **GLM)


def test_glm_equals_transformers_however_it_is_scheduled(glm):
    assert_engine_matches(glm.folder, glm.logprobs, 41)


def test_glm_in_nvfp4(tmp_path):
    assert largest_error(write_checkpoint(tmp_path, "glm_moe_dsa", "nvfp4", **GLM)) < 1e-3


@pytest.mark.parametrize(
    ("change", "same"),
    [
        ({"indexer_types": None, "index_topk_pattern": "FSFS"}, True),
        ({"indexer_types": None, "index_topk_freq": 2, "index_skip_topk_offset": 1}, True),
        ({"indexer_types": ["full", "shared", "shared", "shared"]}, False),
        ({"indexer_rope_interleave": False}, False),
    ],
    ids=str,
)
def test_glms_indexer_follows_its_config(glm, change, same):
    error = largest_error(glm, load_exact(glm.folder, hf_overrides=change))
    assert error < 1e-3 if same else error > 0.05


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("family", DENSE)
def test_dense_qwen_equals_transformers(tmp_path, family, format):
    checkpoint = write_dense(tmp_path, family, format)
    if family != "qwen3":
        publish_with_vision(tmp_path)
    assert largest_error(checkpoint) < 1e-3


def test_a_dense_model_serves_with_its_draft_head(tmp_path):
    write_dense(tmp_path, "qwen3_5_text", "bf16")
    flags, prompt = "--load-format dummy --dtype float32 --num-gpu-blocks-override 32", random_prompt(20)
    plain, drafted = (
        Offline(runner_for(tmp_path, flags, drafts=drafts)).generate([prompt], greedy(8))[0]
        for drafts in (None, HEAD_DRAFTS)
    )
    assert len(plain.token_ids) == 8 and drafted.token_ids == plain.token_ids


@pytest.mark.parametrize("inner", ["language_model.model.", "language_model.", "model.language_model."])
def test_kimis_text_model_loads_from_inside_its_checkpoint(tmp_path, inner):
    checkpoint = write_checkpoint(
        tmp_path, "deepseek_v3", "nvfp4", n_group=1, topk_group=1, num_hidden_layers=2
    )
    tensors = {
        re.sub(r"^model\.", inner, name).replace("lm_head", "language_model.lm_head"): value
        for name, value in read_tensors(tmp_path).items()
    }
    vision = {
        f"{name}.weight": torch.ones(4) for name in ("vision_tower.encoder.norm", "mm_projector.proj.0")
    }
    save_file(tensors | vision, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k25", "text_config": text}))
    assert largest_error(checkpoint) < 1e-3


def test_v4s_text_model_loads_from_its_vision_checkpoint(tmp_path):
    checkpoint = write_published_v4(tmp_path)
    extra = ("vision.norm.weight", "aligner.w1.weight", "image_start", "layers.0.ffn.gate.bias")
    extra += ("layers.0.ffn.gate.bias_vl", "layers.1.ffn.gate.bias_vl")
    save_file(
        read_tensors(tmp_path) | {name: torch.rand(8) for name in extra}, tmp_path / "model.safetensors"
    )
    edit_config(tmp_path, vision_n_layers=32)
    assert largest_error(checkpoint) < 1e-3
