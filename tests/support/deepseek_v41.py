"""DeepSeek V4.1 written plainly: one sequence, no cache, dense masks, and none of the model's code."""

import json
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch.nn.functional import silu, softplus

from tests.support.checkpoints import COMMON, write_tokenizer
from tests.support.deepseek import V4, YARN, quantize_as_published
from tests.support.formats import fp8_config

CONFIG = COMMON | V4 | {
    "model_type": "deepseek_v41_text",
    "num_hidden_layers": 6,
    "num_hash_layers": 0,
    "rms_norm_eps": 1e-20,
    "rope_theta": 1e4,
    "compress_rope_theta": 1.6e5,
    "rope_scaling": YARN,
    "routed_scaling_factor": 1.5,
    "hc_eps": 1e-6,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 4],
    "engram_num_embeddings": [700, 900],
    "engram_vocab_size": 101,
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 2,
}  # fmt: skip
STREAMS, ROUNDS = 4, 20


def rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def best(scores, count):
    """A mask of each row's highest finite scores."""
    order = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(1, order, True) & (scores > -math.inf)


def token_classes(folder):
    tokenizer, seen, classes = Tokenizer.from_file(str(folder / "tokenizer.json")), [], []
    for token in range(tokenizer.get_vocab_size()):
        text = tokenizer.decode([token], skip_special_tokens=False)
        letters = unicodedata.normalize("NFD", unicodedata.normalize("NFKC", text))
        key = re.sub("[ \t\r\n]+", " ", "".join(c for c in letters if not unicodedata.combining(c)).lower())
        key = tokenizer.id_to_token(token) if "\ufffd" in text else (key.strip(" ") or key)
        seen += [key] * (key not in seen)
        classes.append(seen.index(key))
    return classes


@dataclass
class Reference:
    folder: Path
    config: SimpleNamespace
    tensors: dict
    as_cached: Callable = lambda rows, format: rows

    def logprobs(self, token_ids):
        c = self.config
        streams = self.embed(token_ids)[:, None].repeat(1, STREAMS, 1)
        pre, shared = torch.eye(STREAMS)[[0] * len(token_ids)], SimpleNamespace()
        for layer in range(c.num_hidden_layers):
            at = f"layers.{layer}"
            if layer in c.engram_layer_ids:
                streams = streams + self.engram(streams, token_ids, layer)
            for kind in ("attn", "ffn"):
                x = self.norm(torch.einsum("ti,tic->tc", pre, streams), f"{at}.{kind}_norm")
                y = self.attention(x, layer, shared) if kind == "attn" else self.experts(x, f"{at}.ffn")
                pre, post, carry = self.mixes(streams, f"{at}.hc_{kind}")
                streams = post[..., None] * y[:, None] + torch.einsum("tij,tic->tjc", carry, streams)
        return self.linear(self.norm(torch.einsum("ti,tic->tc", pre, streams), "norm"), "head").log_softmax(
            -1
        )

    def embed(self, token_ids):
        return self.tensors["embed.weight"][token_ids]

    def router_bias(self, at):
        return self.tensors[f"{at}.gate.bias"]

    def linear(self, x, name):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, x, name):
        return rms(x, self.config.rms_norm_eps) * self.tensors[f"{name}.weight"]

    def mixes(self, streams, name):
        eps, scale, base = self.config.hc_eps, self.tensors[f"{name}_scale"], self.tensors[f"{name}_base"]
        z = rms(streams.flatten(1), self.config.rms_norm_eps) @ self.tensors[f"{name}_fn"].T
        carry = (z[:, 8:] * scale[2] + base[8:]).view(-1, 4, 4).softmax(-1) + eps
        carry = carry / (carry.sum(-2, keepdim=True) + eps)
        for _ in range(ROUNDS - 1):
            carry = carry / (carry.sum(-1, keepdim=True) + eps)
            carry = carry / (carry.sum(-2, keepdim=True) + eps)
        pre, post = z[:, :4] * scale[0] + base[:4], z[:, 4:8] * scale[1] + base[4:8]
        return pre.sigmoid() + eps, 2 * post.sigmoid(), carry

    def rotate(self, x, positions, ratio):
        c, dims = self.config, self.config.qk_rope_head_dim
        theta, pair = c.compress_rope_theta if ratio else c.rope_theta, torch.arange(dims // 2)
        speeds = theta ** (-2 * pair / dims)
        if ratio:
            length, factor = c.rope_scaling["original_max_position_embeddings"], c.rope_scaling["factor"]
            low, high = (dims * math.log(length / (2 * math.pi * b)) / (2 * math.log(theta)) for b in (32, 1))
            low, high = max(math.floor(low), 0), math.ceil(high)
            slowed = ((pair - low) / (high - low)).clamp(0, 1)
            speeds = speeds * (1 - slowed + slowed / factor)
        angles = (positions[:, None] * speeds).view(len(x), *[1] * (x.dim() - 2), -1)
        turned = torch.complex(x[..., -dims::2], x[..., 1 - dims :: 2]) * torch.exp(1j * angles)
        return torch.cat((x[..., :-dims], torch.view_as_real(turned).flatten(-2)), -1)

    def attention(self, x, layer, shared):
        c, at, p = self.config, f"layers.{layer}.attn", torch.arange(len(x))
        ratio = c.compress_ratios[layer]
        latent = self.norm(self.linear(x, f"{at}.wq_a"), f"{at}.q_norm")
        q = self.rotate(self.linear(latent, f"{at}.wq_b").view(len(x), -1, c.head_dim), p, ratio)
        rows = self.rotate(self.norm(self.linear(x, f"{at}.wkv"), f"{at}.kv_norm"), p, ratio)
        rows = self.as_cached(rows, "v4.1")
        seen = (p <= p[:, None]) & (p > p[:, None] - c.sliding_window)
        if layer in c.kv_source_layer_ids:
            shared.entries, shared.keys = self.compress(x, at, ratio)
        if layer in c.index_source_layer_ids:
            shared.chosen = self.choose(x, latent, layer, shared)
        if ratio:
            rows, seen = torch.cat((rows, shared.entries)), torch.cat((seen, shared.chosen), 1)
        powers = (q @ rows.T / math.sqrt(c.head_dim)).double().exp() * seen[:, None]
        weights = powers / (powers.sum(-1) + self.tensors[f"{at}.attn_sink"].exp())[..., None]
        groups = self.rotate(weights.float() @ rows, -p, ratio).view(len(x), c.o_groups, -1)
        narrowing = self.tensors[f"{at}.wo_a.weight"].view(c.o_groups, c.o_lora_rank, -1)
        return self.linear(torch.einsum("tgc,grc->tgr", groups, narrowing).flatten(1), f"{at}.wo_b")

    def compress(self, x, at, ratio):
        groups = x[: len(x) // ratio * ratio].unflatten(0, (-1, ratio))
        pooled = self.linear(groups, f"{at}.compressor.wkv")
        if ratio > 1:
            pooled = pooled * self.linear(groups, f"{at}.compressor.wgate").softmax(1)
        entries, starts = self.norm(pooled.sum(1), f"{at}.compressor.norm"), torch.arange(len(groups)) * ratio
        keys = self.norm(self.linear(entries, f"{at}.indexer.wk"), f"{at}.indexer.k_norm")
        entries, keys = self.rotate(entries, starts, ratio), self.rotate(keys, starts, ratio)
        return self.as_cached(entries, "v4.1-fp4"), self.as_cached(keys, "index-fp8")

    def choose(self, x, latent, layer, shared):
        c, at, p = self.config, f"layers.{layer}.attn.indexer", torch.arange(len(x))
        ratio, entry = c.compress_ratios[layer], torch.arange(len(shared.keys))
        q = self.rotate(self.linear(latent, f"{at}.wq_b").view(len(x), c.index_n_heads, -1), p, ratio)
        scores = torch.einsum("th,the->te", self.linear(x, f"{at}.weights_proj"), (q @ shared.keys.T).relu())
        visible = (p + 1) // ratio
        scores[entry >= visible[:, None]] = -math.inf
        if layer == c.candidate_source_layer_id:
            peaks = torch.stack([block.amax(1) for block in scores.split(c.candidate_block_size, 1)], 1)
            peaks[p, (visible - 1) // c.candidate_block_size] = math.inf
            shared.candidates = best(peaks, c.candidate_topk_blocks)[:, entry // c.candidate_block_size]
        elif layer > c.candidate_source_layer_id:
            scores[~shared.candidates] = -math.inf
        return best(scores, c.index_topk)

    def experts(self, x, at):
        c = self.config

        def expert(name):
            gate = self.linear(x, f"{at}.{name}.w1").clamp(max=c.swiglu_limit)
            up = self.linear(x, f"{at}.{name}.w3").clamp(-c.swiglu_limit, c.swiglu_limit)
            return self.linear(silu(gate) * up, f"{at}.{name}.w2")

        scores = softplus(self.linear(x, f"{at}.gate")).sqrt()
        weights = scores * best(scores + self.router_bias(at), c.num_experts_per_tok)
        weights *= c.routed_scaling_factor / weights.sum(1, keepdim=True)
        routed = (weights[:, [e]] * expert(f"experts.{e}") for e in range(c.n_routed_experts))
        return sum(routed) + expert("shared_experts")

    def engram(self, streams, token_ids, layer):
        c, w, at = self.config, self.tensors, f"layers.{layer}.engram"
        classes, longest = token_classes(self.folder), c.engram_max_ngram_size
        bound = np.iinfo(np.int64).max // (max(classes) + 1) // 2
        factors = [2 * int(m) + 1 for m in np.random.default_rng(10007 * layer).integers(0, bound, longest)]
        primes = [n for n in range(c.engram_vocab_size, 1000) if all(n % d for d in range(2, n))]
        primes = primes[c.engram_layer_ids.index(layer) * (longest - 1) * c.engram_n_heads :]
        padded, rows = [classes[t] for t in [c.engram_pad_token_id] * longest + list(token_ids)], []
        for position in range(longest, len(padded)):
            mixed = padded[position] * factors[0]
            for back in range(1, longest):
                mixed ^= padded[position - back] * factors[back]
                for head in range((back - 1) * c.engram_n_heads, back * c.engram_n_heads):
                    rows.append(sum(primes[:head]) + mixed % primes[head])
        found = self.linear(w[f"{at}.embed.weight"][rows].view(len(streams), -1), f"{at}.wkv")
        keys, value = found.view(len(streams), STREAMS + 1, -1).split(STREAMS, 1)
        queries, keys = (
            rms(streams, c.rms_norm_eps) * w[f"{at}.q_weight"],
            rms(keys, c.rms_norm_eps) * w[f"{at}.k_weight"],
        )
        match = (queries * keys).sum(-1, keepdim=True) / math.sqrt(c.hidden_size)
        return (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * value


def layer_shapes(c, layer):
    d, dim, rank, index = c.hidden_size, c.head_dim, c.q_lora_rank, c.index_head_dim
    heads, narrow = c.num_attention_heads * dim, c.o_groups * c.o_lora_rank
    weights = {"attn_norm": [d], "ffn_norm": [d], "attn.q_norm": [rank], "attn.kv_norm": [dim]}
    weights |= {"attn.wq_a": [rank, d], "attn.wq_b": [heads, rank], "attn.wkv": [dim, d]}
    weights |= {"attn.wo_a": [narrow, heads // c.o_groups], "attn.wo_b": [d, narrow]}
    weights["ffn.gate"] = [c.n_routed_experts, d]
    for name in ("shared_experts", *(f"experts.{e}" for e in range(c.n_routed_experts))):
        wide = [c.moe_intermediate_size, d]
        weights |= {f"ffn.{name}.w1": wide, f"ffn.{name}.w3": wide, f"ffn.{name}.w2": wide[::-1]}
    others = {"attn.attn_sink": [c.num_attention_heads]}
    others |= {f"ffn.gate.{name}": [c.n_routed_experts] for name in ("bias", "bias_vl")}
    for kind in ("attn", "ffn"):
        others |= {f"hc_{kind}_fn": [24, STREAMS * d], f"hc_{kind}_base": [24], f"hc_{kind}_scale": [3]}
    if layer in c.kv_source_layer_ids:
        weights |= {"attn.compressor.wkv": [dim, d], "attn.compressor.norm": [dim]}
        weights |= {"attn.indexer.wk": [index, dim], "attn.indexer.k_norm": [index]}
        weights |= {"attn.compressor.wgate": [dim, d]} if c.compress_ratios[layer] > 1 else {}
    if layer in c.index_source_layer_ids:
        weights["attn.indexer.wq_b"] = [c.index_n_heads * index, rank]
        weights["attn.indexer.weights_proj"] = [c.index_n_heads, d]
    if layer in c.engram_layer_ids:
        weights["engram.embed"] = [
            c.engram_num_embeddings[c.engram_layer_ids.index(layer)],
            c.engram_head_dim,
        ]
        found = (c.engram_max_ngram_size - 1) * c.engram_n_heads * c.engram_head_dim
        weights["engram.wkv"] = [(STREAMS + 1) * d, found]
        others |= {"engram.q_weight": [STREAMS, d], "engram.k_weight": [STREAMS, d]}
    return {f"{name}.weight": shape for name, shape in weights.items()} | others


def write_v41(folder):
    """In the published form: FP8 in blocks of 32, MXFP4 experts, FP8 tables, and unused tensors."""
    write_tokenizer(folder)
    text_config = CONFIG | {"engram_compressed_vocab_size": max(token_classes(folder)) + 1}
    c, generator = SimpleNamespace(**text_config), torch.Generator().manual_seed(0)
    shapes = {"norm.weight": [c.hidden_size], "image_start": [2], "vision.norm.weight": [2], "mtp.0.x": [2]}
    shapes |= {f"{name}.weight": [c.vocab_size, c.hidden_size] for name in ("embed", "head")}
    for layer in range(c.num_hidden_layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(c, layer).items()}
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = 1 + 0.3 * noise if len(shape) == 1 or "_weight" in name else noise * shape[1] ** -0.5
    stored = quantize_as_published(tensors, "fp8-32")
    for name in (f"layers.{layer}.engram.embed" for layer in c.engram_layer_ids):
        values = (tensors[f"{name}.weight"] * 100).to(torch.float8_e4m3fn)
        scales = 2.0 ** torch.randint(-6, -3, (len(values), c.engram_head_dim // 32), generator=generator)
        stored |= {f"{name}.weight": values, f"{name}.scale": scales.to(torch.float8_e8m0fnu)}
        tensors[f"{name}.weight"] = values.float() * scales.repeat_interleave(32, 1)
    save_file(stored, folder / "model.safetensors")
    quantization = fp8_config(32, scale_fmt="ue8m0", expert_dtype="fp4")
    config = {"model_type": "deepseek_v41", "text_config": text_config, "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config))
    return Reference(folder, c, tensors)
