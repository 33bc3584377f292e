"""Qwen3-Next and Qwen3.5 against transformers."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from moeserve.config import ModelSettings
from moeserve.errors import StartupError
from moeserve.loader.model_loader import load_model
from moeserve.parallel.mesh import Group, Meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.models.test_deepseek_v3 import Drafting, largest_error
from tests.support.checkpoints import forward_logprobs, load_exact
from tests.support.deepseek import assert_engine_matches
from tests.support.qwen import (
    HEAD_DRAFTS,
    assert_drafts_roll_back,
    publish_with_vision,
    read_tensors,
    write_hybrid,
)
from tests.support.runners import random_prompt

EXACT = Target.detect("cpu").exact()
NEXT, QWEN35 = "qwen3_next", "qwen3_5_moe_text"
HEAD_NORMS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


@pytest.fixture(scope="module", params=[NEXT, QWEN35])
def checkpoint(request, tmp_path_factory):
    """Its draft head's layer is a copy of its second."""
    folder = tmp_path_factory.mktemp("hybrid")
    checkpoint, tensors = write_hybrid(folder, request.param), read_tensors(folder)
    head = {
        f"mtp.layers.0.{k.split('.layers.1.')[1]}": v.clone() for k, v in tensors.items() if ".layers.1." in k
    }
    generator = torch.Generator().manual_seed(0)
    head |= {f"mtp.{name}.weight": torch.randn(128, generator=generator) / 4 for name in HEAD_NORMS}
    head["mtp.fc.weight"] = torch.randn(128, 256, generator=generator) / 16
    save_file(tensors | head, folder / "model.safetensors")
    return checkpoint


@pytest.mark.parametrize(
    "drafts", [pytest.param(None, marks=pytest.mark.slow), HEAD_DRAFTS], ids=["plain", "drafts"]
)
def test_it_equals_transformers_however_it_is_scheduled(checkpoint, drafts):
    assert_engine_matches(checkpoint.folder, checkpoint.logprobs, 41, drafts)


def test_drafts_are_rolled_back_wherever_they_fail(checkpoint):
    assert_drafts_roll_back(checkpoint)


@torch.no_grad()
def test_the_draft_head_equals_one_made_of_transformers_layers(checkpoint):
    oracle, tensors, ids = (
        checkpoint.oracle,
        read_tensors(checkpoint.folder),
        torch.tensor([random_prompt(30)]),
    )
    model = oracle.model

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, (128,), 1 + tensors[f"mtp.{name}.weight"], 1e-6)

    hidden = model(ids[:, :-1], use_cache=False).last_hidden_state
    joined = torch.cat(
        (norm(model.embed_tokens(ids[:, 1:]), HEAD_NORMS[0]), norm(hidden, HEAD_NORMS[1])), dim=2
    )
    positions = torch.arange(29)[None]
    angles = model.rotary_emb(
        joined, positions if oracle.config.model_type == NEXT else positions.expand(3, 1, -1)
    )
    causal = torch.full((1, 1, 29, 29), -torch.inf).triu(1)
    drafted = model.layers[1](
        joined @ tensors["mtp.fc.weight"].T, position_embeddings=angles, attention_mask=causal
    )
    loaded = load_model(ModelSettings(model=str(checkpoint.folder)), Selector(EXACT), draft_head=True)
    ours = forward_logprobs(replace(loaded, model=Drafting(loaded)), ids[0].tolist())[:-1]
    assert (ours - oracle.lm_head(norm(drafted, "norm"))[0].log_softmax(dim=1)).abs().max() < 1e-3


@pytest.mark.parametrize("format", ["fp8", "ct-fp8-channel", "nvfp4"])
def test_quantized_projections_keep_their_values_when_regrouped(tmp_path, format):
    assert largest_error(write_hybrid(tmp_path, NEXT, format)) < 1e-3


def test_qwen35_loads_as_published(tmp_path):
    checkpoint = write_hybrid(tmp_path, QWEN35, "fp8", head_dim=128, partial_rotary_factor=0.25)
    publish_with_vision(tmp_path)
    assert largest_error(checkpoint) < 1e-3


def test_an_older_config_gives_the_layers_by_an_interval(tmp_path):
    checkpoint = write_hybrid(tmp_path, NEXT, mlp_only_layers=[1], intermediate_size=64, norm_topk_prob=False)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"full_attention_interval": 2, "rope_theta": 1e4})
    )
    assert largest_error(checkpoint) < 1e-3


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["linear_attention"]},
        {"layer_types": ["linear_attention", "sliding_attention"]},
        {"linear_num_key_heads": 3},
        {"attn_output_gate": False},
        {"output_gate_type": "gelu"},
    ],
    ids=str,
)
def test_a_config_that_it_cannot_follow_is_refused_by_its_key(checkpoint, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        load_exact(checkpoint.folder, hf_overrides=change)


def test_heads_that_ranks_cannot_share_are_refused(checkpoint):
    with pytest.raises(StartupError, match="may be 1, 2, 4"):
        load_model(ModelSettings(model=str(checkpoint.folder)), Selector(EXACT), Meshes(tensor=Group(0, 3)))
