import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeserve.config.model import ModelSettings
from moeserve.errors import StartupError
from moeserve.loader.model_loader import ModelLoader, load_model
from moeserve.loader.splits import layout_meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import FAMILIES, forward_logprobs, load_exact, random_model, write_checkpoint

TOKENS = torch.randint(320, (40,), generator=torch.Generator().manual_seed(0)).tolist()
CPU = Target.detect("cpu").exact()


def assert_matches(folder, checkpoint, device="cpu", **settings):
    actual = forward_logprobs(load_exact(folder, device, **settings), TOKENS, device)
    torch.testing.assert_close(actual, checkpoint.logprobs(TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, device, family, format):
    assert_matches(tmp_path, write_checkpoint(tmp_path, family, format), device)


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_under_transformers_in_memory_names(tmp_path, family):
    checkpoint = write_checkpoint(tmp_path / "usual", family, "float32")
    random_model(family).save_pretrained(tmp_path / "new", save_original_format=False, max_shard_size="1MB")
    assert_matches(tmp_path / "new", checkpoint)


def test_float16_weights(tmp_path):
    checkpoint = write_checkpoint(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: value.half() for name, value in load_file(path).items()}, path)
    assert_matches(tmp_path, checkpoint)


@pytest.mark.parametrize(("flag", "format"), [("fp8", "fp8"), ("nvfp4", "nvfp4")])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_quantizing_while_loading_equals_a_quantized_checkpoint(tmp_path, family, flag, format):
    write_checkpoint(tmp_path / "dense", family)
    assert_matches(
        tmp_path / "dense", write_checkpoint(tmp_path / "quantized", family, format), quantization=flag
    )


@pytest.mark.parametrize("flag", ["fp8", "nvfp4"])
def test_a_bf16_copy_that_kept_an_fp8_config_is_quantized_too(tmp_path, flag):
    write_checkpoint(tmp_path / "dense")
    expected = write_checkpoint(tmp_path / "quantized", format=flag)
    stale = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert_matches(tmp_path / "dense", expected, quantization=flag, hf_overrides=stale)


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, is_copy):
    from transformers import AutoModelForCausalLM

    write_checkpoint(tmp_path, "granitemoe", "float32")
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors["model.embed_tokens.weight"].clone()
    head[-1] += 0 if is_copy else 1
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors", {"format": "pt"})
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor([TOKENS])).logits[0].detach()
    loaded = load_exact(tmp_path)
    torch.testing.assert_close(forward_logprobs(loaded, TOKENS), logits.log_softmax(-1), atol=1e-3, rtol=0)
    assert ModelLoader(ModelSettings(str(tmp_path)))._config_as_stored.tie_word_embeddings == is_copy


@pytest.mark.parametrize("quantization", [None, "fp8", "nvfp4"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_dummy_weights_need_only_the_config(tmp_path, device, family, quantization):
    (tmp_path / "config.json").write_text(random_model(family).config.to_json_string())
    loaded = load_exact(tmp_path, device, load_format="dummy", quantization=quantization)
    logprobs = forward_logprobs(loaded, TOKENS, device)
    assert logprobs.isfinite().all() and len(logprobs.argmax(dim=1).unique()) > 5


def test_progress_rises_to_the_size_of_the_tensors(tmp_path):
    size = sum(value.numel() * 2 for value in write_checkpoint(tmp_path).dequantized.values())
    reports = []
    load_model(ModelSettings(str(tmp_path)), Selector(CPU), progress=lambda *report: reports.append(report))
    assert len(reports) > 10 and reports == sorted(reports) and reports[-1] == ("Loading", size, size)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_split_through_scale_blocks_is_refused_before_loading(tmp_path, load_format):
    write_checkpoint(tmp_path, format="fp8", num_hidden_layers=1, head_dim=128, moe_intermediate_size=256)
    settings, selector = ModelSettings(str(tmp_path), load_format=load_format), Selector(CPU)
    with pytest.raises(StartupError, match=r"down_proj.*may be 1, 2, or 4 with --enable-expert-parallel\.$"):
        load_model(settings, selector, layout_meshes(4, 1))
    assert not selector.choices
    load_model(settings, selector, layout_meshes(4, 4))


def test_a_draft_head_that_is_not_there(tmp_path):
    write_checkpoint(tmp_path, num_hidden_layers=1)
    with pytest.raises(StartupError, match="no draft head"):
        load_model(ModelSettings(str(tmp_path)), Selector(CPU), draft_head=True)


@pytest.mark.parametrize(
    "overrides",
    [
        {"interleave_moe_layer_step": 1, "use_qk_norm": False},
        {"attn_temperature_tuning": False, "moe_layers": [0, 3], "no_rope_layers": [0, 1, 1, 0]},
        {"attention_chunk_size": None},
    ],
)
def test_llama4_variants(tmp_path, overrides):
    assert_matches(tmp_path, write_checkpoint(tmp_path, "llama4_text", **overrides))


def test_llama4_has_its_own_default_rope_base(tmp_path):
    checkpoint = write_checkpoint(tmp_path, "llama4_text")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_matches(tmp_path, checkpoint)


def test_groups_of_one_expert_are_refused(tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3")
    with pytest.raises(StartupError, match="n_group"):
        load_exact(tmp_path, hf_overrides={"n_group": 8, "topk_group": 4})


def test_llama4_as_published_with_its_vision_tower(tmp_path):
    rope = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
    rope |= {"original_max_position_embeddings": 64}
    checkpoint = write_checkpoint(tmp_path, "llama4_text", rope_parameters=rope | {"rope_theta": 5e5})
    tensors = {f"language_model.{k}": v for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors |= {
        f"{name}.weight": torch.ones(4) for name in ("vision_model.norm", "multi_modal_projector.linear_1")
    }
    save_file(tensors, tmp_path / "model.safetensors")
    text = json.loads((tmp_path / "config.json").read_text())
    text = {
        key: value
        for key, value in text.items()
        if key not in ("layer_types", "moe_layers", "rope_parameters")
    }
    text |= {"no_rope_layers": [], "rope_scaling": rope, "rope_theta": 5e5, "attn_temperature_tuning": 4}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text}))
    assert_matches(tmp_path, checkpoint)
