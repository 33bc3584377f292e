"""Tiny checkpoints of DeepSeek's sparse families, at sizes where their indexers have to choose."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.formats import QUANTIZED
from tests.support.offline import every_way
from tests.support.runners import EXACT, assert_replies_match, greedy, random_prompt, runner_for

# With fewer heads, many scores are exactly zero, and transformers breaks those ties as it likes.
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 8}
V32 = FAMILIES["deepseek_v3"] | INDEXER | {"num_hidden_layers": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
V4 = INDEXER | {
    "num_hidden_layers": 3,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_hash_layers": 1,
    "compress_ratios": [0, 4, 128],
    "sliding_window": 8,
    "swiglu_limit": 1.0,
}
NGRAM_DRAFTS = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}'
QUANTIZED_MODULE = re.compile(
    r"(.*\.(attn\.(wq_a|wq_b|wkv|wo_a|wo_b|indexer\.wq_b)|w[123]|engram\.wkv))\.weight"
)
PUBLISHED_NAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
)


def write_v32(folder, format="bf16", **overrides):
    return write_checkpoint(folder, "deepseek_v32", format, **V32 | overrides)


def write_v4(folder, **overrides):
    """As transformers saves it."""
    checkpoint = write_checkpoint(folder, "deepseek_v4", **V4 | {"rope_parameters": YARN} | overrides)
    tensors = load_file(folder / "model.safetensors")
    for name in (name for name in tensors if name.endswith("tid2eid")):
        draws = torch.rand(
            len(tensors[name]), V4["n_routed_experts"], generator=torch.Generator().manual_seed(0)
        )
        tensors[name] = checkpoint.dequantized[name] = draws.argsort()[
            :, : tensors[name].shape[1]
        ].contiguous()
    save_file({name: value.clone() for name, value in tensors.items()}, folder / "model.safetensors")
    return checkpoint


def quantize_as_published(tensors, format):
    """The tensors to store. The quantised ones are replaced in `tensors` by what they dequantise to."""
    stored = {}
    for name, value in tensors.items():
        if match := QUANTIZED_MODULE.fullmatch(name):
            encode = QUANTIZED["mxfp4"].encode_experts if ".experts." in name else QUANTIZED[format].encode
            weight, parts = encode(value)
            stored |= {f"{match[1]}.{part}": data.clone() for part, data in parts.items()}
            tensors[name] = weight.dequantize()
        else:
            stored[name] = value
    return stored


def write_published_v4(folder):
    """With DeepSeek's own tensor names and config, FP8 projections, MXFP4 experts and a draft layer."""
    checkpoint = write_v4(folder)
    stored = {"mtp.0.norm.weight": torch.ones(4)}
    for name, value in quantize_as_published(checkpoint.dequantized, "mxfp4").items():
        for pattern, replacement in PUBLISHED_NAMES:
            name = re.sub(pattern, replacement, name)
        stored[name] = value
    save_file(stored, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    own = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    config = {key: value for key, value in saved.items() if key not in own} | V4
    config |= {"rope_scaling": YARN, "quantization_config": QUANTIZED["mxfp4"].config}
    config["compress_ratios"] = [*V4["compress_ratios"], 0]
    (folder / "config.json").write_text(json.dumps(config))
    return checkpoint


def assert_engine_matches(folder, logprobs_of, length, drafts=None):
    """Alone, batched, chunked, from the prefix cache and after preemption, over caches full of NaN."""
    runner, prompt = runner_for(folder, EXACT, drafts=drafts), random_prompt(length)
    for cache in runner.pools.by_name.values():
        cache.view(torch.uint8).fill_(255)
    replies = every_way(runner, prompt, greedy(9, logprobs=0, prompt_logprobs=0))
    tokens = replies["alone"].token_ids
    expected = logprobs_of(prompt + tokens)
    assert tokens == expected[len(prompt) - 1 : -1].argmax(dim=1).tolist()
    assert_replies_match(replies, prompt, tokens, lambda _: expected)
