"""Models of a few layers, at published widths, whose random weights are made to expose faults."""

import json
import zlib
from types import SimpleNamespace
from unittest.mock import patch

import torch

from moeserve.checkpoint.dummy import DummyWeights

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN3 = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 3,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 4096,
    "rope_theta": 1e6,
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 16384,  # the published one would only add gigabytes
    "hidden_size": 7168,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "intermediate_size": 18432,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 4096,
}
# Small enough for Triton's interpreter.
NARROW_QWEN3 = QWEN3 | {
    "vocab_size": 320,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
}
OUTLIERS = [3, 130, 131]


class ExposingWeights(DummyWeights):
    """Distinct layers, random norms, unequal scales, a small embedding, and channels 100 times the rest."""

    channels: int
    fault = staticmethod(lambda name, values: values)

    def _random(self, name, shape):
        values = super()._random(name, shape)
        if len(shape) == 1:
            values *= 3
            if shape[0] == self.channels:  # a norm's weight is 1 + values / 10
                values[OUTLIERS] = 1000
        elif shape[1] == self.channels and not name.endswith(("embed_tokens.weight", "o_proj", "down_proj")):
            values[:, OUTLIERS] /= 100  # or they would drown every other channel
        if "proj" in name:
            generator = torch.Generator(values.device).manual_seed(zlib.crc32(name.encode()))
            blocks = torch.rand(
                [-(-size // 128) for size in shape], generator=generator, device=values.device
            )
            scales = (0.4 + blocks).repeat_interleave(128, 0).repeat_interleave(128, 1)
            values *= scales[: shape[0], : shape[1]]
        return self.fault(name, values).bfloat16().float()


def write_config(folder, config, quantization=None):
    if quantization:
        config = config | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def exposing_weights(folder, fault=None):
    """Within this, `--load-format dummy` gives such weights. `fault(name, values)` may spoil them."""
    settings = {"channels": json.loads((folder / "config.json").read_text())["hidden_size"]}
    if fault:
        settings["fault"] = staticmethod(fault)
    return patch("moeserve.loader.model_loader.DummyWeights", type("Weights", (ExposingWeights,), settings))


def poison(runner):
    """Fill the caches with NaN, and on a GPU every free block too, those of the graphs' pool included."""
    for cache in runner.pools.by_name.values():
        cache.view(torch.uint8).fill_(255)
    if runner.device.type != "cuda":
        return
    torch.cuda.synchronize()
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "inactive":
                memory = {"shape": (block["size"],), "typestr": "|u1", "data": (address, False), "version": 2}
                torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory), device="cuda").fill_(255)
            address += block["size"]
