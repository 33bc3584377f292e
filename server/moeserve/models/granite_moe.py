"""Granite MoE: a plain mixture of experts with four fixed multipliers."""

from torch import Tensor

from moeserve.layers.attention.gqa import GroupedQueryAttention, Heads
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer
from moeserve.layers.moe import MixtureOfExperts, router
from moeserve.layers.residual.prenorm import PreNorm
from moeserve.layers.rope import build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import Model, ModelConfig
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.routing import RoutingRule


class GraniteMoeConfig(ModelConfig, frozen=True, kw_only=True):
    num_key_value_heads: int
    num_experts: int
    num_experts_per_tok: int
    intermediate_size: int
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: float = 1.0

    @property
    def prenorm(self) -> PreNorm:
        return PreNorm(self.hidden_size, self.rms_norm_eps, scale=self.residual_multiplier)

    @property
    def heads(self) -> Heads:
        dim = self.hidden_size // self.num_attention_heads
        return Heads(self.num_attention_heads, self.num_key_value_heads, dim)


class GraniteMoe(Model):
    config_class = GraniteMoeConfig
    tensor_aliases = ((r"\.router\.weight$", ".router.layer.weight"),)

    def __init__(self, config: GraniteMoeConfig, build: Builder) -> None:
        model = build / "model"
        rope = build_rope(build, config.rope_parameters, config.heads.dim)
        self.config = config
        self.embed = Embedding(
            model / "embed_tokens", config.vocab_size, config.hidden_size, config.embedding_multiplier
        )
        layers = build.layers(lambda i: _layer(config, model / "layers" / i, rope), config.num_hidden_layers)
        self.decoder = config.prenorm.decoder(model / "norm", layers)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden) / self.config.logits_scaling


def _layer(config: GraniteMoeConfig, build: Builder, rope: Rope) -> DecoderLayer:
    hidden_size, moe = config.hidden_size, build / "block_sparse_moe"
    attention = GroupedQueryAttention(
        build / "self_attn", hidden_size, config.heads, rope, config.attention_multiplier
    )
    route = router(
        moe / "router.layer", config.num_experts, hidden_size, RoutingRule(config.num_experts_per_tok)
    )
    experts = MixtureOfExperts(moe / "experts", route, config.intermediate_size)
    return config.prenorm.layer(build, attention, experts)
