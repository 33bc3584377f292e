"""Llama 4 Scout and Maverick: chunked attention with a global layer in every four, and one expert a token."""

from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from moeserve.layers.attention.gqa import GroupedQueryAttention, Heads
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer, Sublayer
from moeserve.layers.linear import GatedMlp
from moeserve.layers.moe import MixtureOfExperts, router
from moeserve.layers.rope import RopeConfig, build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import INSIDE_MULTIMODAL, Model, ModelConfig
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.routing import Routing, RoutingRule


class Llama4Rope(RopeConfig, frozen=True):
    rope_theta: float = 500_000.0


class Llama4Config(ModelConfig, frozen=True, kw_only=True):
    num_key_value_heads: int
    num_experts: int
    intermediate_size: int
    intermediate_size_mlp: int
    num_experts_per_tok: Literal[1] = 1
    head_dim: int = 128
    rms_norm_eps: float = 1e-5
    rope_parameters: Llama4Rope = Llama4Rope()
    use_qk_norm: bool = True
    moe_layers: tuple[int, ...] | None = None
    interleave_moe_layer_step: int = 1
    no_rope_layers: tuple[int, ...] = ()  # despite its name, 1 marks a layer that has RoPE
    no_rope_layer_interval: int = 4
    attention_chunk_size: Annotated[int, msgspec.Meta(gt=0)] | None = 8192  # null means no chunks
    layer_types: tuple[Literal["chunked_attention", "full_attention"], ...] = ()
    attn_temperature_tuning: int | bool = True
    floor_scale: int = 8192
    attn_scale: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(0 < len(each) < self.num_hidden_layers for each in (self.no_rope_layers, self.layer_types)):
            raise ValueError("no_rope_layers and layer_types need an entry for each layer")

    @property
    def heads(self) -> Heads:
        return Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)

    def has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return (layer + 1) % self.no_rope_layer_interval != 0

    def local_chunk(self, layer: int) -> int | None:
        chunked = self.layer_types[layer] == "chunked_attention" if self.layer_types else self.has_rope(layer)
        return self.attention_chunk_size if chunked else None

    def is_dense(self, layer: int) -> bool:
        if self.moe_layers is not None:
            return layer not in self.moe_layers
        return (layer + 1) % self.interleave_moe_layer_step != 0


class Llama4(Model):
    config_class = Llama4Config
    tensor_aliases = INSIDE_MULTIMODAL

    def __init__(self, config: Llama4Config, build: Builder) -> None:
        model = build / "model"
        rope = build_rope(build, config.rope_parameters, config.head_dim, interleaved=True)
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, config.hidden_size)
        layers = build.layers(
            lambda i: _layer(config, model / "layers" / i, i, rope), config.num_hidden_layers
        )
        self.decoder = config.prenorm.decoder(model / "norm", layers)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)
        for vision in ("*vision_model.*", "*multi_modal_projector.*"):
            build.source.skip(vision)


class SharpeningAttention(GroupedQueryAttention):
    """Attention with no RoPE, whose queries grow with the logarithm of their position."""

    def __init__(self, config: Llama4Config, build: Builder, local_chunk: int | None) -> None:
        super().__init__(build, config.hidden_size, config.heads, rope=None, local_chunk=local_chunk)
        self.config = config
        self.query_channels = config.num_attention_heads * config.head_dim // self.group.size

    def from_qkv(self, qkv: Tensor, batch: Batch) -> Tensor:
        steps = (batch.positions[:, None] + 1) // self.config.floor_scale
        qkv[:, : self.query_channels].mul_(1 + self.config.attn_scale * steps.float().log1p())
        return super().from_qkv(qkv, batch)


class InputWeightedExperts(MixtureOfExperts):
    """The router's weight scales the expert's input instead of its output."""

    weighs_inputs = True

    def routed(self, x: Activations, batch: Batch) -> tuple[Activations, Routing]:
        rows = plain(x)
        experts, weights = self.route(rows, batch.token_slots)
        return (rows * weights).to(rows.dtype), Routing(experts, torch.ones_like(weights))


def _layer(config: Llama4Config, build: Builder, index: int, rope: Rope) -> DecoderLayer:
    attention = _attention(config, build / "self_attn", index, rope)
    mlp = _mlp(config, build / "feed_forward", index)
    return config.prenorm.layer(build, attention, mlp)


def _attention(config: Llama4Config, build: Builder, layer: int, rope: Rope) -> Sublayer:
    rotates, chunk = config.has_rope(layer), config.local_chunk(layer)
    if not rotates and config.attn_temperature_tuning:
        return SharpeningAttention(config, build, chunk)
    # The model normalises heads after RoPE, but with no weight that is the same as before it.
    ones = torch.ones(config.head_dim, device=build.target.device)
    return GroupedQueryAttention(
        build,
        config.hidden_size,
        config.heads,
        rope if rotates else None,
        qk_norms=(ones, ones) if rotates and config.use_qk_norm else None,
        eps=config.rms_norm_eps,
        local_chunk=chunk,
    )


def _mlp(config: Llama4Config, build: Builder, layer: int) -> Sublayer:
    hidden_size, width = config.hidden_size, config.intermediate_size
    if config.is_dense(layer):
        return GatedMlp(build, hidden_size, config.intermediate_size_mlp)
    route = router(
        build / "router", config.num_experts, hidden_size, RoutingRule(1, "sigmoid", renormalize=False)
    )
    shared = GatedMlp(build / "shared_expert", hidden_size, width).partial
    return InputWeightedExperts(build / "experts", route, width, shared)
