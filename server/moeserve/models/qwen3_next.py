"""Qwen3-Next, and Qwen3.5 and later: three layers of gated delta net to one of gated attention."""

from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from moeserve.layers.attention.gated import GatedAttention, GatedProjections
from moeserve.layers.attention.gated_delta_net import DeltaNetShape, GatedDeltaNet
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer, Sublayer
from moeserve.layers.linear import GatedMlp, linear
from moeserve.layers.moe import with_gated_shared_expert
from moeserve.layers.norm import rms_norm
from moeserve.layers.residual.prenorm import PreNorm
from moeserve.layers.rope import RopeConfig, build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import DraftHead, Model, ModelConfig
from moeserve.models.qwen3_moe import Qwen3MoeConfig
from moeserve.models.vision.qwen import qwen_tower
from moeserve.models.vision.tower import Tower, VisionSettings
from moeserve_kernels.formats.activations import plain
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.routing import RoutingRule
from moeserve_kernels.ops.residual.norm import Norm

Size = Annotated[int, msgspec.Meta(gt=0)]
UNUSED_TENSORS = ("mtp.*", "model.visual.*")


class QuarterRope(RopeConfig, frozen=True):
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.25


class Qwen3NextConfig(Qwen3MoeConfig, frozen=True, kw_only=True):
    supports_partial_rope: ClassVar[bool] = True
    interleaved: ClassVar[bool] = True
    attention_types: ClassVar[tuple[str, ...]] = ("full_attention",)

    shared_expert_intermediate_size: Size = 512
    head_dim: int | None = 256
    norm_topk_prob: bool = True
    rope_parameters: QuarterRope = QuarterRope()
    layer_types: tuple[str, ...] = ()
    full_attention_interval: Size = 4
    attn_output_gate: bool = True
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4
    output_gate_type: Literal["silu", "swish", "sigmoid"] | None = "silu"
    mtp_num_hidden_layers: int = 1
    mtp_use_dedicated_embeddings: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_types and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer entries than there are layers")
        if unknown := set(self.layer_types) - {"linear_attention", *self.attention_types}:
            raise ValueError(f"layer_types has the unknown kind {min(unknown)}")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads must divide linear_num_value_heads")
        if not self.attn_output_gate:
            raise ValueError("attn_output_gate must be true")

    @property
    def prenorm(self) -> PreNorm:
        return PreNorm(self.hidden_size, self.rms_norm_eps, norm_offset=1)

    @property
    def delta(self) -> DeltaNetShape:
        return DeltaNetShape(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
            self.linear_conv_kernel_dim,
            "sigmoid" if self.output_gate_type == "sigmoid" else "silu",
            self.interleaved,
        )

    @property
    def rotary_dims(self) -> int:
        return int(self.heads.dim * self.rope_parameters.partial_rotary_factor)

    def is_recurrent(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def has_draft_head(self, build: Builder) -> bool:
        usable = self.mtp_num_hidden_layers > 0 and not self.mtp_use_dedicated_embeddings
        return usable and build.source.has("mtp.pre_fc_norm_hidden.weight")

    def rope(self, build: Builder) -> Rope:
        return build_rope(build, self.rope_parameters, self.rotary_dims)

    def mlp(self, build: Builder, layer: int | None) -> Sublayer:
        """`layer` is None in a draft head, which has experts if the model has any."""
        if not self.num_experts or (layer is not None and self.is_dense(layer)):
            return GatedMlp(build, self.hidden_size, self.intermediate_size)
        rule = RoutingRule(self.num_experts_per_tok, renormalize=self.norm_topk_prob)
        widths = self.moe_intermediate_size, self.shared_expert_intermediate_size
        return with_gated_shared_expert(build, self.num_experts, self.hidden_size, *widths, rule)


class Qwen35Config(Qwen3NextConfig, frozen=True, kw_only=True):
    interleaved: ClassVar[bool] = False


class Qwen3Next(Model):
    config_class: ClassVar[type[ModelConfig]] = Qwen3NextConfig

    def __init__(self, config: Qwen3NextConfig, build: Builder) -> None:
        model = build / "model"
        self.config, self.rope = config, config.rope(build)
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, config.hidden_size)
        layers = build.layers(lambda i: self.layer(model / "layers" / i, i), config.num_hidden_layers)
        self.decoder = config.prenorm.decoder(model / "norm", layers)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)
        for unused in UNUSED_TENSORS:
            build.source.skip(unused)

    def build_draft_head(self, build: Builder) -> DraftHead | None:
        return QwenMtpHead(self, build) if self.config.has_draft_head(build) else None

    def norm(self, build: Builder) -> Norm:
        return rms_norm(build, self.config.hidden_size, self.config.rms_norm_eps, offset=1)

    def layer(self, build: Builder, index: int | None) -> DecoderLayer:
        """`index` is None for the draft head's."""
        config, hidden_size, eps = self.config, self.config.hidden_size, self.config.rms_norm_eps
        mixer: Sublayer
        if index is not None and config.is_recurrent(index):
            mixer = GatedDeltaNet(build / "linear_attn", hidden_size, config.delta, eps)
        else:
            at = build / "self_attn"
            mixer = GatedAttention(at, GatedProjections(at, hidden_size, config.heads, self.rope, eps))
        return config.prenorm.layer(build, mixer, config.mlp(build / "mlp", index))


class Qwen35(Qwen3Next):
    config_class = Qwen35Config
    tensor_aliases = ((r"^model\.language_model\.", "model."),)

    def build_tower(self, build: Builder, settings: VisionSettings) -> Tower | None:
        return qwen_tower(build, settings, self.rope, self.config.rope_parameters)


class QwenMtpHead(DraftHead):
    """One layer of full attention. It shares the embedding and the output layer."""

    def __init__(self, model: Qwen3Next, root: Builder) -> None:
        hidden_size, build = model.config.hidden_size, root / "mtp"
        self.output = model.head.for_single_drafts(root)
        self.norms = model.norm(build / "pre_fc_norm_embedding"), model.norm(build / "pre_fc_norm_hidden")
        self.fc = linear(build, build.weight("fc", hidden_size, 2 * hidden_size))
        layer = model.layer(build / "layers.0", None)
        self.decoder = model.config.prenorm.decoder(build / "norm", [layer])

    def __call__(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> Tensor:
        return self.decoder(self._joined(hidden, embedded), batch).hidden

    def fill(self, hidden: Tensor, embedded: Tensor, batch: Batch) -> None:
        self.decoder.fill(self._joined(hidden, embedded), batch)

    def _joined(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        normed = [plain(norm(x)) for norm, x in zip(self.norms, (embedded, hidden), strict=True)]
        return self.fc(torch.cat(normed, dim=1))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)
