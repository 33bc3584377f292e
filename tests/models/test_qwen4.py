"""Qwen4-Exp and Qwen4-MoE against transformers, and every hybrid family on several ranks."""

import pytest
import torch
from safetensors.torch import save_file

from moeserve.config import ModelSettings
from moeserve.engine.startup.sizing import Costs
from moeserve.errors import StartupError
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.models.test_deepseek_v3 import largest_error
from tests.parallel.test_layouts import load, logprobs
from tests.support.checkpoints import forward_logprobs, load_exact
from tests.support.deepseek import assert_engine_matches
from tests.support.qwen import (
    HEAD_DRAFTS,
    assert_drafts_roll_back,
    publish_with_vision,
    read_tensors,
    write_hybrid,
)
from tests.support.ranks import layout, run_ranks
from tests.support.runners import random_prompt, runner_for

EXP = "qwen4_exp_text"
TABLE = "layers.0.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("qwen4"), EXP)


def write_published(folder):
    """With FP8 weights, and one table in FP8 shards under one scale."""
    checkpoint = write_hybrid(folder, EXP, "fp8")
    tensors, scale = read_tensors(folder), torch.tensor([2**-9 * 1.5]).bfloat16()
    for name in [name for name in tensors if TABLE in name]:
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        checkpoint.dequantized[name] = tensors[name].float() * scale.float()
    save_file(tensors | {f"model.{TABLE}.weight_scale": scale}, folder / "model.safetensors")
    publish_with_vision(folder)
    return checkpoint


def test_it_equals_transformers_however_it_is_scheduled(checkpoint):
    assert_engine_matches(checkpoint.folder, checkpoint.logprobs, 41)


def test_drafts_are_rolled_back_wherever_they_fail(checkpoint):
    assert_drafts_roll_back(checkpoint)


def test_the_choice_of_blocks_matters_at_that_length(checkpoint):
    assert largest_error(checkpoint, load_exact(checkpoint.folder, hf_overrides={"indexer_budget": 64})) > 0.1


def test_an_fp8_cache_is_compact_and_close(checkpoint):
    settings, exact = ModelSettings(str(checkpoint.folder)), Target.detect("cpu").exact()
    plain, compact = (load_model(settings, Selector(exact), fp8_cache=fp8) for fp8 in (False, True))
    assert Costs.of(compact.pools).page < 0.3 * Costs.of(plain.pools).page  # which holds float32 here
    prompt = random_prompt(40)
    assert 1e-3 < (forward_logprobs(compact, prompt) - checkpoint.logprobs(prompt)).abs().median() < 0.1


def test_n_grams_stop_at_the_end_of_a_text(checkpoint):
    tokens = [1, 9, 8, 7, 1, 1, 6, 1, 5, 4, 3, 1]
    ours = forward_logprobs(load_exact(checkpoint.folder), tokens)
    assert (ours - checkpoint.logprobs(tokens)).abs().max() < 1e-3


def test_it_loads_as_published(tmp_path):
    assert largest_error(write_published(tmp_path)) < 1e-3


def test_qwen4_moe_has_the_same_layers(tmp_path):
    if not hasattr(pytest.importorskip("transformers"), "Qwen4MoeTextConfig"):
        pytest.skip("needs a later transformers")
    others = {"hc_count": 3, "ngram_size": 4, "indexer_compress_ratio": 2, "output_gate_type": None}
    assert largest_error(write_hybrid(tmp_path, "qwen4_moe_text", **others)) < 1e-3


@pytest.mark.parametrize("lost", ["weight_scale", "shard_4.weight"])
def test_a_table_that_lacks_a_part_is_refused(tmp_path, lost):
    write_published(tmp_path)
    tensors = read_tensors(tmp_path)
    del tensors[f"model.language_model.{TABLE}.{lost}"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=TABLE):
        load_exact(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"indexer_budget": 9}, {"indexer_kv_heads": 2}, {"indexer_head_dim": 8}, {"eos_token_id": []}],
    ids=str,
)
def test_a_config_that_it_cannot_follow_is_refused_by_its_key(checkpoint, change):
    with pytest.raises(StartupError, match=next(iter(change))):
        load_exact(checkpoint.folder, hf_overrides=change)


def test_a_checkpoint_without_its_draft_head_is_refused_by_name(checkpoint):
    with pytest.raises(StartupError, match=r"no draft head.*qwen4_exp"):
        runner_for(checkpoint.folder, drafts=HEAD_DRAFTS)


def run_prompts(meshes, rank, folders, prompts):
    selector, own = Selector(Target.detect("cpu").exact()), prompts[rank // meshes.tensor.size]
    return [logprobs(load(folder, meshes, selector), own, 37, meshes.device) for folder in folders]


@pytest.mark.parametrize(
    ("dp", "tp"), [(1, 4), pytest.param(2, 2, marks=pytest.mark.slow)], ids=["TP4", "DP2xTP2"]
)
def test_four_ranks_with_expert_parallelism_equal_transformers(checkpoint, tmp_path, dp, tp):
    """The delta net's heads are shared out, and the two key heads copied. A second replica is idle."""
    checkpoints, prompts = [checkpoint, write_hybrid(tmp_path, "qwen3_next")], [random_prompt(37), []]
    results = run_ranks(layout(dp, tp, ep=True), run_prompts, [each.folder for each in checkpoints], prompts)
    for index, each in enumerate(checkpoints):
        expected = each.logprobs(prompts[0]).numpy()
        assert max(abs(rank[index] - expected).max() for rank in results[:tp]) < 1e-3
