"""DeepSeek V2 and V3, with R1, V3.1 and Kimi K2 to K2.7: latent attention, and shared and routed experts."""

from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.attention.mla import LatentAttention, LatentHeads
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer, Sublayer
from moeserve.layers.linear import GatedMlp, linear
from moeserve.layers.moe import MixtureOfExperts, router
from moeserve.layers.norm import rms_norm
from moeserve.layers.rope import build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import INSIDE_MULTIMODAL, DraftHead, Model, ModelConfig
from moeserve_kernels.formats.activations import plain
from moeserve_kernels.ops.moe.routing import RoutingRule

Size = Annotated[int, msgspec.Meta(gt=0)]


class DeepseekV3Config(ModelConfig, frozen=True, kw_only=True):
    intermediate_size: Size
    moe_intermediate_size: Size
    num_experts: int
    num_experts_per_tok: int
    n_shared_experts: int | None = 1
    first_k_dense_replace: int = 3
    scoring_func: Literal["sigmoid", "softmax"] = "sigmoid"
    # Plain top-k; within the groups that have the best experts; or with a bias, by each group's best two.
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_group: Size | None = 8
    topk_group: Size | None = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True
    num_nextn_predict_layers: int = 1

    @property
    def heads(self) -> LatentHeads:
        return LatentHeads(
            self.num_attention_heads,
            self.qk_nope_head_dim,
            self.v_head_dim,
            self.q_lora_rank,
            self.kv_lora_rank,
        )

    @property
    def softmax_scale(self) -> float:
        gain = self.rope_parameters.yarn_gain(self.rope_parameters.mscale_all_dim or 0)
        return gain**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5

    @property
    def routing(self) -> RoutingRule:
        groups = 1 if self.topk_method == "greedy" else self.n_group or 1
        return RoutingRule(
            self.num_experts_per_tok,
            self.scoring_func,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            groups=groups,
            top_groups=min(self.topk_group or groups, groups),
            group_score="top2" if self.topk_method == "noaux_tc" else "max",
        )

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace


class DeepseekV2Config(DeepseekV3Config, frozen=True, kw_only=True):
    n_shared_experts: int | None = 2
    first_k_dense_replace: int = 0
    routed_scaling_factor: float = 1.0
    scoring_func: Literal["sigmoid", "softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "greedy"
    norm_topk_prob: bool = False
    num_nextn_predict_layers: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.norm_topk_prob:  # DeepSeek's code, transformers and vLLM each read it differently
            raise ValueError("norm_topk_prob must be false")


class DeepseekV3(Model):
    config_class: ClassVar[type[ModelConfig]] = DeepseekV3Config
    tensor_aliases = INSIDE_MULTIMODAL

    def __init__(self, config: DeepseekV3Config, build: Builder) -> None:
        model, depth = build / "model", config.num_hidden_layers
        self.config = config
        self.rope = build_rope(build, config.rope_parameters, config.qk_rope_head_dim, config.rope_interleave)
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, config.hidden_size)
        self.decoder = config.prenorm.decoder(
            model / "norm", build.layers(lambda i: self.layer(build, i), depth)
        )
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)
        for draft_layer in range(depth, depth + config.num_nextn_predict_layers):
            build.source.skip(model.name(f"layers.{draft_layer}.*"))
        for vision in ("*vision_tower.*", "*mm_projector.*"):
            build.source.skip(vision)

    def build_draft_head(self, build: Builder) -> DraftHead | None:
        stored = build.source.has(build.name(f"model.layers.{self.config.num_hidden_layers}.enorm.weight"))
        return DeepseekMtpHead(self, build) if stored and self.config.num_nextn_predict_layers else None

    def layer(self, root: Builder, index: int) -> DecoderLayer:
        config, build = self.config, root / "model.layers" / index
        attention, mlp = self.attention(build / "self_attn", index), _mlp(config, build / "mlp", index)
        return config.prenorm.layer(build, attention, mlp)

    def attention(self, build: Builder, layer: int) -> Sublayer:
        config = self.config
        return LatentAttention(build, config.hidden_size, config.heads, self.rope, config.softmax_scale)


class DeepseekV2(DeepseekV3):
    config_class = DeepseekV2Config


class DeepseekMtpHead(DraftHead):
    """One more layer, stored after the model's last. It shares the embedding and the output layer."""

    def __init__(self, model: DeepseekV3, root: Builder) -> None:
        config = model.config
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        build = root / "model.layers" / config.num_hidden_layers
        self.output = model.head.for_drafts(root)
        self.token_norm = rms_norm(build / "enorm", hidden_size, eps)
        self.hidden_norm = rms_norm(build / "hnorm", hidden_size, eps)
        self.join = linear(build, build.weight("eh_proj", hidden_size, 2 * hidden_size))
        layer = model.layer(root, config.num_hidden_layers)
        self.decoder = config.prenorm.decoder(build / "shared_head.norm", [layer])

    def __call__(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        return self.decoder(self._joined(hidden, embedded), batch).hidden

    def fill(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> None:
        self.decoder.fill(self._joined(hidden, embedded), batch)

    def _joined(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        parts = self.token_norm(embedded), self.hidden_norm(hidden)
        return self.join(torch.cat([plain(part) for part in parts], dim=1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)


def _mlp(config: DeepseekV3Config, build: Builder, layer: int) -> Sublayer:
    hidden_size, width, rule = config.hidden_size, config.moe_intermediate_size, config.routing
    if config.is_dense(layer):
        return GatedMlp(build, hidden_size, config.intermediate_size)
    kept = config.num_experts // rule.groups * rule.top_groups
    too_few_to_score = rule.group_score != "max" and 1 < rule.groups == config.num_experts  # by its best two
    if config.num_experts % rule.groups or kept < rule.top_k or too_few_to_score:
        raise StartupError("The config's n_group and topk_group do not fit its numbers of experts.")
    bias = "e_score_correction_bias" if config.topk_method == "noaux_tc" else None
    route = router(build / "gate", config.num_experts, hidden_size, rule, bias)
    shared = None
    if config.n_shared_experts:
        shared = GatedMlp(build / "shared_experts", hidden_size, config.n_shared_experts * width).partial
    return MixtureOfExperts(build / "experts", route, width, shared)
