"""Tiny models with their draft heads, written plainly: one sequence, no cache, and gradients for training."""

import json
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy

from tests.support import deepseek_v41, qwen
from tests.support.checkpoints import COMMON, random_model, write_tokenizer
from tests.support.deepseek import V4, YARN
from tests.support.deepseek_v41 import STREAMS, Reference, layer_shapes, rms

HIDDEN, VOCAB, DRAFTS = COMMON["hidden_size"], COMMON["vocab_size"], 3
TRUNKS = {
    "deepseek_v3": {"num_hidden_layers": 2},
    "deepseek_v4": V4 | {"rope_parameters": YARN, "num_hash_layers": 0, "compress_rate_hca": 16},
    "qwen3_5_moe_text": qwen.FAMILIES["qwen3_5_moe_text"],
    "qwen4_exp_text": qwen.FAMILIES["qwen4_exp_text"] | {"ple_layer_ids": [1]},
}
DSPARK = {"dspark_noise_token_id": 3, "dspark_markov_rank": 16}


def random_tensors(shapes, center=1):
    generator = torch.Generator().manual_seed(1)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        name: (center + 0.3 * x if x.dim() == 1 else x * x.shape[1] ** -0.5).requires_grad_()
        for name, x in noise.items()
    }


class Transformers:
    """One of transformers' models, with the residual laid open."""

    def __init__(self, family, seed=0, **changes):
        self.model = random_model(family, seed, **TRUNKS[family] | changes).eval()
        self.model.set_attn_implementation("eager")
        self.parameters, self.save = self.model.parameters, self.model.save_pretrained

    def __call__(self, tokens, first_input=None):
        """The final norm's output, and the residual after each layer."""
        layers, after = self.model.model.layers, []
        hooks = [layer.register_forward_hook(lambda _, __, output: after.append(output)) for layer in layers]
        if first_input is not None:
            swap = lambda _, inputs: (first_input.reshape(inputs[0].shape), *inputs[1:])  # noqa: E731
            hooks.append(layers[0].register_forward_pre_hook(swap))
        hidden = self.model.model(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return hidden, [x.reshape(len(tokens), -1, HIDDEN) for x in after]

    def embed(self, tokens):
        return self.model.model.embed_tokens.weight[tokens]

    def output(self, hidden):
        return self.model.lm_head(hidden)


class Headed:
    """`trunk` is the model, and `tensors` holds the head's weights by their published names."""

    def parameters(self):
        return [*self.trunk.parameters(), *self.tensors.values()]

    @torch.no_grad()
    def logprobs(self, tokens):
        return self.trunk.output(self.trunk(tokens)[0]).log_softmax(-1)

    def save(self, folder):
        self.trunk.save(folder)
        write_tokenizer(folder)
        tensors = load_file(folder / "model.safetensors") | self.stored()
        save_file({name: x.detach().clone() for name, x in tensors.items()}, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | self.config_keys))
        self.folder = folder
        return self

    @property
    def speculative_config(self):
        return json.dumps({"method": self.method, "num_speculative_tokens": DRAFTS})


class Mtp(Headed):
    """The head's layer, final norm and merging of streams are those of a model with one layer."""

    method, norm_offset, reads_streams = "mtp", 0, False

    def __init__(self):
        self.trunk = Transformers(self.family)
        self.head = Transformers(self.family, 1, num_hidden_layers=1, **self.layer_kind)
        self.config_keys = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
        shapes = {f"{self.prefix}{name}.weight": shape for name, shape in self.shapes.items()}
        self.tensors = random_tensors(shapes, 1 - self.norm_offset)

    def parameters(self):
        return [*super().parameters(), *self.head.parameters()]

    def stored(self):
        with tempfile.TemporaryDirectory() as folder:
            self.head.save(folder)
            saved = load_file(Path(folder) / "model.safetensors")
            kept = {
                name: x.clone() for name, x in saved.items() if not re.search(r"embed|(^|_)head\.w", name)
            }
        renamed = {
            self.rename(re.sub(r"^(model\.)?(language_model\.)?", "", name)): x for name, x in kept.items()
        }
        return renamed | self.tensors

    def rename(self, name):
        return self.prefix + name

    def norm(self, x, name):
        return rms(x, 1e-6) * (self.norm_offset + self.tensors[f"{self.prefix}{name}.weight"])

    def linear(self, x, name):
        return x @ self.tensors[f"{self.prefix}{name}.weight"].T

    def run(self, stack, tokens, first_input=None):
        """The logits, and the state that the head reads."""
        hidden, residuals = stack(tokens, first_input)
        return self.trunk.output(hidden), residuals[-1] if self.reads_streams else hidden

    def run_head(self, state, next_tokens):
        return self.run(self.head, next_tokens, self.join(self.trunk.embed(next_tokens), state))

    @torch.no_grad()
    def draft(self, tokens, choose):
        """Yields each draft's logits. `choose(logits, position)` draws the token that follows a position."""
        tokens, state = list(tokens), self.run(self.trunk, tokens[:-1])[1]
        for _ in range(DRAFTS):
            logits, output = self.run_head(state, tokens[1:])
            yield logits[-1]
            state = torch.cat((state, output[-1:]))
            tokens.append(choose(logits[-1], len(tokens) - 1))

    def loss(self, tokens):
        """The head also learns to read its own output, as later drafts make it."""
        logits, state = self.run(self.trunk, tokens[:-1])
        total = cross_entropy(logits, torch.tensor(tokens[1:]))
        for depth in 1, 2:
            logits, state = self.run_head(state[:-1], tokens[depth:-1])
            total = total + cross_entropy(logits, torch.tensor(tokens[depth + 1 :]))
        return total


class V3Mtp(Mtp):
    family, prefix = "deepseek_v3", "model.layers.2."
    layer_kind = {"first_k_dense_replace": 0}
    shapes = {"enorm": [HIDDEN], "hnorm": [HIDDEN], "eh_proj": [HIDDEN, 2 * HIDDEN]}

    def rename(self, name):
        return self.prefix + re.sub(r"^norm", "shared_head.norm", name.removeprefix("layers.0."))

    def join(self, embedded, hidden):
        return self.linear(
            torch.cat((self.norm(embedded, "enorm"), self.norm(hidden, "hnorm")), 1), "eh_proj"
        )


class V4Mtp(Mtp):
    family, prefix, reads_streams = "deepseek_v4", "mtp.0.", True
    layer_kind = {"compress_ratios": [0]}
    shapes = {"enorm": [HIDDEN], "hnorm": [HIDDEN], "e_proj": [HIDDEN] * 2, "h_proj": [HIDDEN] * 2}

    def rename(self, name):
        return self.prefix + name.removeprefix("layers.0.")

    def join(self, embedded, streams):
        token = self.linear(self.norm(embedded, "enorm"), "e_proj")
        return self.linear(self.norm(streams, "hnorm"), "h_proj") + token[:, None]


class Qwen35Mtp(Mtp):
    family, prefix, norm_offset = "qwen3_5_moe_text", "mtp.", 1
    layer_kind = {"layer_types": ["full_attention"]}
    shapes = {"pre_fc_norm_embedding": [HIDDEN], "pre_fc_norm_hidden": [HIDDEN], "fc": [HIDDEN, 2 * HIDDEN]}

    def join(self, embedded, hidden):
        normed = self.norm(embedded, "pre_fc_norm_embedding"), self.norm(hidden, "pre_fc_norm_hidden")
        return self.linear(torch.cat(normed, 1), "fc")


class FlashNextMtp(Mtp):
    family, prefix, norm_offset, reads_streams = "qwen4_exp_text", "mtp.", 1, True
    layer_kind = {"layer_types": ["full_attention"], "ple_layer_ids": []}
    shapes = {"pre_fc_norm_embedding": [HIDDEN], "pre_fc_norm_hidden": [STREAMS * HIDDEN]}
    shapes |= {"fc_embedding": [HIDDEN] * 2, "fc_hidden": [HIDDEN] * 2}

    def join(self, embedded, streams):
        token = self.linear(self.norm(embedded, "pre_fc_norm_embedding"), "fc_embedding")
        together = self.norm(streams.flatten(1), "pre_fc_norm_hidden").view(streams.shape)
        return self.linear(together, "fc_hidden") + token[:, None]


@dataclass
class V41(Reference):
    """As `Transformers`, but it gives the residual that enters each layer, and logits for a hidden state."""

    def __call__(self, tokens):
        self.entering = []
        self.logprobs(tokens)
        return self.hidden, self.entering

    def mixes(self, streams, name):
        self.entering += [streams] * name.endswith("attn")
        return super().mixes(streams, name)

    def norm(self, x, name):
        self.hidden = super().norm(x, name)  # the final norm is the last
        return self.hidden

    def embed(self, tokens):
        return self.tensors["embed.weight"][tokens]

    def output(self, hidden):
        return self.linear(hidden, "head")

    def parameters(self):
        return self.tensors.values()

    def save(self, folder):
        save_file({name: x.detach() for name, x in self.tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(vars(self.config)))


class Dspark(Headed):
    method, layers = "dspark", 3

    def __init__(self, config, markov_names):
        self.config = c = SimpleNamespace(**config)
        self.last = last = f"mtp.{self.layers - 1}"
        self.markov = [f"{last}.markov_head.{name}" for name in markov_names]
        shapes = {f"{name}.weight": [VOCAB, DSPARK["dspark_markov_rank"]] for name in self.markov}
        shapes |= {"mtp.0.main_proj.weight": [HIDDEN, 3 * HIDDEN], "mtp.0.main_norm.weight": [HIDDEN]}
        shapes |= {f"{last}.norm.weight": [HIDDEN], f"{last}.confidence_head.proj.weight": [1, HIDDEN + 16]}
        if not self.lagging:
            shapes |= {f"{last}.hc_head_fn": [STREAMS, STREAMS * HIDDEN], f"{last}.hc_head_base": [STREAMS]}
            shapes[f"{last}.hc_head_scale"] = [1]
        for layer in range(self.layers):
            shapes |= {f"mtp.{layer}.{name}": shape for name, shape in layer_shapes(c, -1).items()}
        self.tensors = random_tensors(shapes)
        self.parts = Reference(None, c, self.tensors)

    def stored(self):
        return self.tensors

    def base_logits(self, residuals, tokens, anchors):
        """[anchors, DRAFTS, vocabulary]: each block starts with the token at its anchor."""
        r, anchors = self.parts, torch.tensor(anchors)
        tapped = [residuals[layer].mean(1) for layer in self.config_keys["dspark_target_layer_ids"]]
        context = r.norm(r.linear(torch.cat(tapped, 1), "mtp.0.main_proj"), "mtp.0.main_norm")
        ids = torch.full((len(anchors), DRAFTS), DSPARK["dspark_noise_token_id"])
        ids[:, 0] = torch.tensor(tokens)[anchors]
        streams = self.trunk.embed(ids.flatten())[:, None].repeat(1, STREAMS, 1)
        earlier = torch.eye(STREAMS)[[0] * len(streams)]
        for at in (f"mtp.{layer}" for layer in range(self.layers)):
            for kind in "attn", "ffn":
                pre, post, carry = r.mixes(streams, f"{at}.hc_{kind}")
                x = torch.einsum("ti,tic->tc", earlier if self.lagging else pre, streams)
                x, earlier = r.norm(x, f"{at}.{kind}_norm"), pre
                y = (
                    r.experts(x, f"{at}.ffn")
                    if kind == "ffn"
                    else self.attend(x, context, anchors, f"{at}.attn")
                )
                streams = post[..., None] * y[:, None] + torch.einsum("tij,tic->tjc", carry, streams)
        if not self.lagging:
            weight, scale, base = (self.tensors[f"{self.last}.hc_head_{x}"] for x in ("fn", "scale", "base"))
            logits = rms(streams.flatten(1), self.config.rms_norm_eps) @ weight.T
            earlier = (logits * scale + base).sigmoid() + self.config.hc_eps
        self.merged = torch.einsum("ti,tic->tc", earlier, streams)
        hidden = r.norm(self.merged, f"{self.last}.norm")
        return self.trunk.output(hidden).view(len(anchors), DRAFTS, -1)

    def attend(self, x, context, anchors, at):
        r, c, known = self.parts, self.config, torch.arange(len(context))
        own, starts = (anchors[:, None] + torch.arange(DRAFTS)).flatten(), anchors.repeat_interleave(DRAFTS)
        q = r.linear(r.norm(r.linear(x, f"{at}.wq_a"), f"{at}.q_norm"), f"{at}.wq_b").view(
            len(x), -1, c.head_dim
        )
        q = r.rotate(q if self.lagging else rms(q, c.rms_norm_eps), own, 0)
        rows = r.norm(r.linear(torch.cat((context, x)), f"{at}.wkv"), f"{at}.kv_norm")
        rows = r.rotate(rows, torch.cat((known, own)), 0)
        in_window = (known < starts[:, None]) & (known >= starts[:, None] - c.sliding_window)
        seen = torch.cat((in_window, starts == starts[:, None]), 1)
        scores = (q @ rows.T / math.sqrt(c.head_dim)).masked_fill(~seen[:, None], -math.inf)
        sinks = self.tensors[f"{at}.attn_sink"].expand(len(x), -1)[..., None]
        weights = torch.cat((scores, sinks), 2).softmax(2)[..., :-1]
        groups = r.rotate(weights @ rows, -own, 0).view(len(x), c.o_groups, -1)
        narrowing = self.tensors[f"{at}.wo_a.weight"].view(c.o_groups, c.o_lora_rank, -1)
        return r.linear(torch.einsum("tgc,grc->tgr", groups, narrowing).flatten(1), f"{at}.wo_b")

    def bias(self, previous):
        return self.parts.linear(self.tensors[f"{self.markov[0]}.weight"][previous], self.markov[1])

    @torch.no_grad()
    def draft(self, tokens, choose):
        previous, anchor, self.confidences = tokens[-1], len(tokens) - 1, []
        for depth, base in enumerate(self.base_logits(self.trunk(tokens[:-1])[1], tokens, [anchor])[0]):
            logits = base + self.bias(previous)
            features = torch.cat((self.merged[depth], self.tensors[f"{self.markov[0]}.weight"][previous]))
            self.confidences += self.parts.linear(features, f"{self.last}.confidence_head.proj").sigmoid()
            yield logits
            previous = choose(logits, anchor + depth)

    def loss(self, tokens):
        (hidden, residuals), ids = self.trunk(tokens[:-1]), torch.tensor(tokens)
        anchors = list(range(2, len(tokens) - DRAFTS, 2))
        places = torch.tensor(anchors)[:, None] + torch.arange(DRAFTS)
        drafted = self.base_logits(residuals, tokens, anchors) + self.bias(ids[places])
        own = cross_entropy(self.trunk.output(hidden), ids[1:])
        return own + cross_entropy(drafted.flatten(0, 1), ids[places + 1].flatten())


class V4Dspark(Dspark):
    lagging = False

    def __init__(self):
        self.trunk = Transformers("deepseek_v4")
        self.config_keys = DSPARK | {"dspark_target_layer_ids": [0, 1, 2], "num_nextn_predict_layers": 1}
        super().__init__(deepseek_v41.CONFIG | {"rms_norm_eps": 1e-6}, ("markov_w1", "markov_w2"))


class V41Dspark(Dspark):
    """Its head has fewer experts than the model, and taps layers on both sides of the last KV source."""

    lagging = True

    def __init__(self):
        config = deepseek_v41.CONFIG | {"engram_layer_ids": [], "engram_num_embeddings": []}
        c, shapes = SimpleNamespace(**config), {"norm.weight": [HIDDEN]}
        shapes |= {f"{name}.weight": [VOCAB, HIDDEN] for name in ("embed", "head")}
        for layer in range(c.num_hidden_layers):
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in layer_shapes(c, layer).items()}
        self.trunk = V41(None, c, random_tensors(shapes))
        self.config_keys = DSPARK | {"dspark_target_layer_ids": [3, 4, 5], "num_nextn_predict_layers": 3}
        self.config_keys |= {"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 3}
        super().__init__(config | {"n_routed_experts": 4, "num_experts_per_tok": 3}, ("embed", "head"))


HEADS = {
    "V3": V3Mtp,
    "V4": V4Mtp,
    "V4 DSpark": V4Dspark,
    "V4.1 DSpark": V41Dspark,
    "Qwen3.5": Qwen35Mtp,
    "Flash-Next": FlashNextMtp,
}
