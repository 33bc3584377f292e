"""DeepSeek V2, V3 and V3.2 against transformers."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.config import ModelSettings
from moeserve.errors import StartupError
from moeserve.layers.decoder import DecoderOutput
from moeserve.loader.model_loader import load_model
from moeserve.parallel.mesh import Group, Meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs, hidden_states, load_exact, write_checkpoint
from tests.support.deepseek import NGRAM_DRAFTS, V32, assert_engine_matches, write_v32
from tests.support.runners import random_prompt

EXACT = Target.detect("cpu").exact()
FULL_V2 = {"q_lora_rank": 64, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}


def largest_error(checkpoint, loaded=None, length=40):
    prompt = random_prompt(length)
    ours = forward_logprobs(loaded or load_exact(checkpoint.folder), prompt)
    return (ours - checkpoint.logprobs(prompt)).abs().max()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v2", {}),
        ("deepseek_v2", FULL_V2 | {"routed_scaling_factor": 3.0}),
        ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False, "rope_parameters": None}),
    ],
    ids=["V2-Lite", "V2", "V3 with other settings"],
)
def test_variants_equal_transformers(tmp_path, family, overrides):
    assert largest_error(write_checkpoint(tmp_path, family, **overrides)) < 1e-3


def test_kimi_k2_is_v3_with_one_group(tmp_path):
    checkpoint = write_checkpoint(tmp_path, "deepseek_v3", n_group=1, topk_group=1, rms_norm_eps=1e-2)
    edit_config(tmp_path, model_type="kimi_k2")
    assert largest_error(checkpoint) < 1e-3


def test_v3_equals_transformers_however_it_is_scheduled(tmp_path):
    assert_engine_matches(tmp_path, write_checkpoint(tmp_path, "deepseek_v3", "fp8").logprobs, 41)


@pytest.mark.parametrize(
    ("format", "drafts"), [("bf16", None), ("fp8-ue8m0", NGRAM_DRAFTS)], ids=["", "drafts"]
)
def test_v32_equals_transformers_however_it_is_scheduled(tmp_path, format, drafts):
    assert_engine_matches(tmp_path, write_v32(tmp_path, format).logprobs, 41, drafts)


def test_v32s_choice_matters_at_that_length(tmp_path):
    checkpoint = write_v32(tmp_path)
    assert largest_error(checkpoint, load_exact(tmp_path, hf_overrides={"index_topk": 64})) > 0.1


def test_an_fp8_cache_holds_rows_over_the_checkpoints_scale(tmp_path):
    checkpoint, scale = write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1), 0.004  # it clips some
    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    save_file(
        tensors | {"model.layers.0.self_attn.k_scale": torch.tensor(scale)}, tmp_path / "model.safetensors"
    )
    attention = checkpoint.oracle.model.layers[0].self_attn
    expand = attention.expand_kv
    attention.expand_kv = lambda *parts: expand(
        *((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x in parts)
    )
    loaded = load_model(ModelSettings(model=str(tmp_path)), Selector(EXACT), fp8_cache=True)
    assert largest_error(checkpoint, loaded) < 1e-3 < largest_error(checkpoint)


def test_heads_that_ranks_cannot_share_are_refused(tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=1)
    with pytest.raises(StartupError, match="may be 1, 2, 4"):
        load_model(ModelSettings(model=str(tmp_path)), Selector(EXACT), Meshes(tensor=Group(0, 3)))


@pytest.mark.parametrize("change", [{"n_group": 3}, {"n_group": 8, "topk_group": 1}, {"n_group": 0}], ids=str)
def test_groups_that_do_not_fit_the_experts_are_refused(tmp_path, change):
    write_checkpoint(tmp_path, "deepseek_v3", num_hidden_layers=2)
    with pytest.raises(StartupError, match="n_group"):
        load_exact(tmp_path, hf_overrides=change)


class Drafting:
    """Stands in for a model: its output at a position is the draft head's, given the true next token.

    It also checks that filling the head's caches alone writes just what running the head does.
    """

    def __init__(self, loaded):
        self.loaded, self.logits = loaded, loaded.draft_head.logits

    def embed(self, token_ids):
        return token_ids

    def decoder(self, _, batch):
        following = self.loaded.model.embed(batch.token_ids.roll(-1))
        head, hidden = self.loaded.draft_head, hidden_states(self.loaded.model, batch)
        filled = {name: cache.clone() for name, cache in batch.caches.items()}
        head.fill(hidden, following, replace(batch, caches=filled))
        drafted = head(hidden, following, batch)
        assert all(torch.equal(cache, filled[name]) for name, cache in batch.caches.items())
        return DecoderOutput(drafted, drafted, ())


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("deepseek_v3", {}), ("deepseek_v32", V32), ("glm_moe_dsa", V32)],
    ids=["V3", "V3.2", "GLM-5"],
)
def test_the_draft_head_equals_transformers_own(tmp_path, family, overrides):
    from transformers.modeling_layers import MtpModel

    if not hasattr(MtpModel, "forward_layer"):
        pytest.skip("needs a later transformers")
    # The last layer of a model of three becomes the head of a model of two.
    oracle = write_checkpoint(tmp_path, family, "float32", **overrides | {"num_hidden_layers": 3}).oracle
    if family != "deepseek_v3":  # its config class does not describe the head
        config = oracle.config
        config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = (
            1,
            config.layer_types[:1],
            ["sparse"],
        )
    head = MtpModel(oracle, 1)
    layer = head.layers[0]
    layer.mtp_block = oracle.model.layers.pop(2)
    if family == "glm_moe_dsa":  # its layers also return their top-k
        layer.mtp_block.register_forward_hook(lambda module, inputs, outputs: outputs[0])
    oracle.config.num_hidden_layers = 2
    tensors = {name: value.clone() for name, value in load_file(tmp_path / "model.safetensors").items()}
    torch.manual_seed(0)
    parts = {
        "enorm": layer.enorm,
        "hnorm": layer.hnorm,
        "eh_proj": layer.eh_proj,
        "shared_head.norm": layer.post_norm,
    }
    for name, module in parts.items():
        tensors[f"model.layers.2.{name}.weight"] = module.weight.add_(torch.randn_like(module.weight) * 0.1)
    tensors["model.layers.2.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, num_hidden_layers=2)

    ids = torch.tensor([random_prompt(30)])
    hidden = oracle.model(ids[:, :-1], use_cache=False).last_hidden_state
    drafted = head.forward_layer(0, hidden, torch.arange(1, 30)[None], None, input_ids=ids[:, 1:])
    loaded = load_model(ModelSettings(model=str(tmp_path)), Selector(EXACT), draft_head=True)
    ours = forward_logprobs(replace(loaded, model=Drafting(loaded)), ids[0].tolist())[:-1]
    assert (ours - oracle.lm_head(drafted)[0].log_softmax(dim=1)).abs().max() < 1e-3
