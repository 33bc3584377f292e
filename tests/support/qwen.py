"""Tiny checkpoints of Qwen's hybrid families, and their kernels' specifications."""

import json
import re
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file

from moeserve.engine.runner.drafts import NgramDrafter
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.synthetic import random_weight
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.block_sparse import BlockAttentionSpec
from moeserve_kernels.ops.attention.gqa import AttentionSpec
from moeserve_kernels.ops.gated_delta_net import DeltaNetSpec
from moeserve_kernels.ops.gemm import MlpSpec
from moeserve_kernels.ops.moe.experts import ExpertsSpec
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.ops.moe.few_tokens import FewTokenExpertsSpec
from moeserve_kernels.ops.residual.gated_hc import GatedHcSpec
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import NGRAM_DRAFTS
from tests.support.formats import quantize_checkpoint
from tests.support.offline import Offline
from tests.support.runners import assert_replies_match, greedy, random_prompt, runner_for

HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "num_experts": 8,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
MROPE = {
    "rope_parameters": HYBRID["rope_parameters"] | {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
}
QWEN4 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "output_gate_type": "sigmoid",
    "hc_lowrank": 16,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 96,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 101,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 5,
    "indexer_n_heads": 16,  # with fewer, many scores are zero, and transformers breaks those ties as it likes
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
FAMILIES = {
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID | MROPE,
    "qwen4_exp_text": HYBRID | MROPE | QWEN4,
    "qwen4_moe_text": HYBRID | MROPE | QWEN4,
}
HEAD_DRAFTS = '{"method": "mtp", "num_speculative_tokens": 2}'


def read_tensors(folder):
    return {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}


def write_hybrid(folder, family, format="bf16", **overrides):
    """As transformers saves it, but with heads that remember: its own forget within a token or two."""
    checkpoint = write_checkpoint(folder, family, **FAMILIES[family] | overrides)
    tensors = read_tensors(folder)
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name] = torch.linspace(-6, 0, len(tensors[name])).bfloat16()
        checkpoint.dequantized[name] = tensors[name].float()
    save_file(tensors, folder / "model.safetensors")
    if format != "bf16":
        checkpoint.dequantized |= quantize_checkpoint(folder, tensors, format)
    return checkpoint


def publish_with_vision(folder):
    """Nests the config and the names as Qwen does, and adds weights that serving text does not need."""
    tensors = {
        re.sub(r"^model\.(?!language_model)", "model.language_model.", name): value
        for name, value in read_tensors(folder).items()
    }
    unused = {name: torch.ones(4) for name in ("model.visual.merger.norm.weight", "mtp.norm.weight")}
    save_file(unused | tensors, folder / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    text["layer_types"] = [re.sub("^(?!linear).*", "full_attention", kind) for kind in text["layer_types"]]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "vision_config": {"hidden_size": 8}}
    outer["quantization_config"] = text.pop("quantization_config", None)
    (folder / "config.json").write_text(json.dumps(outer | {"text_config": text}))


def assert_drafts_roll_back(checkpoint):
    """Drafts are the true continuation but for a few tokens, so each number of them gets accepted."""
    prompt = random_prompt(21)
    (reply,) = Offline(runner_for(checkpoint.folder)).generate([prompt], greedy(24))
    guesses = torch.tensor([*prompt, *reply.token_ids, *[0] * 8], dtype=torch.int32)
    guesses[[25, 26, 29, 33, 41]] ^= 1

    def draft(drafter, step, state, batches):
        for slot in step.sampling_slots.tolist():
            ahead = slice(int(state.tables.lengths[slot]), int(state.tables.lengths[slot]) + 3)
            state.tables.history[slot, ahead] = guesses[ahead]

    engine = Offline(runner_for(checkpoint.folder, drafts=NGRAM_DRAFTS))
    with patch.object(NgramDrafter, "__call__", draft):
        (drafted,) = engine.generate([prompt], greedy(24, logprobs=0, prompt_logprobs=0))
    assert len(engine.stats) < 16
    assert_replies_match({"drafted": drafted}, prompt, reply.token_ids, checkpoint.logprobs)


def delta_spec(target, key_heads, heads, dim, **options):
    """Its heads remember for anything from a token to thousands."""
    taps = probe_rows(target, 4, (2 * key_heads + heads) * dim, seed=7).float() / 2
    rates = torch.logspace(-4, 1, heads, device=target.device)
    biases, norm = (probe_rows(target, size, seed=8).float() for size in (heads, dim))
    return DeltaNetSpec(key_heads, dim, taps, rates, biases, 1 + norm / 4, **options)


def block_attention_spec(target, heads, kv_heads, dim, top_k, length, kv_scales=None, **options):
    angles = probe_rows(target, length + 8, dim // 8, seed=7).float()
    rope, norms = Rope(torch.cat((angles.cos(), angles.sin()), dim=1)), probe_rows(target, 2, dim, seed=8)
    dense = AttentionSpec(
        heads, kv_heads, dim, dim**-0.5, 64, rope, tuple(norms.float()), kv_scales=kv_scales, **options
    )
    return BlockAttentionSpec(dense, 4, top_k, length)


def gated_spec(target, channels, rank, format=None):
    up = probe_rows(target, 4 * channels, rank, seed=4) * rank**-0.5
    down = probe_rows(target, rank + 8, 4 * channels, seed=6) * (4 * channels) ** -0.5
    gains = 1 + 0.3 * probe_rows(target, 4, channels, seed=5).float()
    return GatedHcSpec(gains, 1e-6, down.bfloat16(), up.bfloat16(), format)


def few_token_spec(target, count, width, hidden_size, top_k):
    shapes = list(enumerate([(width, hidden_size), (width, hidden_size), (hidden_size, width)]))
    routed, shared = (
        [random_weight(format, *stack, *shape, device=target.device, seed=seed) for seed, shape in shapes]
        for format, stack in (("fp8", [count]), ("bf16", []))
    )
    experts, gate = ExpertsSpec(*routed, top_k=top_k), probe_rows(target, hidden_size, seed=5) / 32
    return FewTokenExpertsSpec(HopperExperts(experts, target), experts, MlpSpec(*shared), gate)
