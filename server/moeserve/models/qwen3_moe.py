"""Qwen3: grouped-query attention with normalised heads, and softmax-routed experts or a dense MLP."""

from typing import ClassVar

from moeserve.layers.attention.gqa import GroupedQueryAttention, Heads
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer, Sublayer
from moeserve.layers.linear import GatedMlp
from moeserve.layers.moe import MixtureOfExperts, router
from moeserve.layers.rope import build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import Model, ModelConfig
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.routing import RoutingRule


class Qwen3MoeConfig(ModelConfig, frozen=True, kw_only=True):
    num_key_value_heads: int
    num_experts: int = 0  # a dense model has none of these three
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    head_dim: int | None = None
    intermediate_size: int = 6144
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.num_experts) != bool(self.num_experts_per_tok and self.moe_intermediate_size):
            raise ValueError("experts need num_experts, num_experts_per_tok and moe_intermediate_size")

    @property
    def heads(self) -> Heads:
        dim = self.head_dim or self.hidden_size // self.num_attention_heads
        return Heads(self.num_attention_heads, self.num_key_value_heads, dim)

    def is_dense(self, layer: int) -> bool:
        return (
            not self.num_experts
            or layer in self.mlp_only_layers
            or (layer + 1) % self.decoder_sparse_step != 0
        )


class Qwen3Config(Qwen3MoeConfig, frozen=True, kw_only=True):
    head_dim: int | None = 128


class Qwen3Moe(Model):
    config_class: ClassVar[type[ModelConfig]] = Qwen3MoeConfig

    def __init__(self, config: Qwen3MoeConfig, build: Builder) -> None:
        model = build / "model"
        rope = build_rope(build, config.rope_parameters, config.heads.dim)
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, config.hidden_size)
        layers = build.layers(
            lambda i: _layer(config, model / "layers" / i, i, rope), config.num_hidden_layers
        )
        self.decoder = config.prenorm.decoder(model / "norm", layers)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)


class Qwen3(Qwen3Moe):
    config_class = Qwen3Config


def _layer(config: Qwen3MoeConfig, build: Builder, index: int, rope: Rope) -> DecoderLayer:
    attention = _attention(config, build / "self_attn", rope)
    mlp = _mlp(config, build / "mlp", index)
    return config.prenorm.layer(build, attention, mlp)


def _attention(config: Qwen3MoeConfig, build: Builder, rope: Rope) -> Sublayer:
    heads = config.heads
    norms = build.tensor("q_norm.weight", heads.dim), build.tensor("k_norm.weight", heads.dim)
    return GroupedQueryAttention(
        build, config.hidden_size, heads, rope, qk_norms=norms, eps=config.rms_norm_eps
    )


def _mlp(config: Qwen3MoeConfig, build: Builder, layer: int) -> Sublayer:
    if config.is_dense(layer):
        return GatedMlp(build, config.hidden_size, config.intermediate_size)
    rule = RoutingRule(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    route = router(build / "gate", config.num_experts, config.hidden_size, rule)
    return MixtureOfExperts(build / "experts", route, config.moe_intermediate_size)
