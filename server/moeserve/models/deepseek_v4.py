"""DeepSeek V4: a window and compressed entries for attention, four residual streams, and hash routing."""

from typing import ClassVar, Literal, Self

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.functional import embedding

from moeserve.errors import StartupError
from moeserve.layers.attention.compressed_sparse import (
    CompressedKv,
    CompressedSparseAttention,
    WindowHeads,
)
from moeserve.layers.attention.compressor import Compressor, compressor_weights
from moeserve.layers.attention.indexer import (
    EntryPool,
    IndexHeads,
    LightningIndexer,
    RowShape,
    head_weights,
    index_queries,
)
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Decoder, DecoderLayer, Sublayer
from moeserve.layers.linear import GatedMlp, linear
from moeserve.layers.moe import MixtureOfExperts, SharedExpert, router
from moeserve.layers.residual.mhc import MhcRule
from moeserve.layers.rope import RopeConfig, build_rope
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import BlockDraftHead, DraftHead, Model, ModelConfig
from moeserve.models.deepseek_v3 import Size
from moeserve.models.heads.deepseek_v4_mtp import DeepseekV4MtpHead
from moeserve.models.heads.dspark import DsparkHead
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.moe.routing import Router, RoutingRule

# How transformers names the kinds of layer, with the ratios that the published configs give for them.
INDEXED, UNINDEXED = "compressed_sparse_attention", "heavily_compressed_attention"
RATIOS = {"sliding_attention": 0, INDEXED: 4, UNINDEXED: 128}
UNUSED_TENSORS = ("mtp.*", "vision.*", "aligner.*", "image_*", "*.gate.bias_vl")


class TwoRopes(RopeConfig, frozen=True):
    """Published configs give only the scaling of layers with entries. transformers spells out both tables."""

    main: RopeConfig | None = None
    compress: RopeConfig | None = None


class DeepseekV4Config(ModelConfig, frozen=True, kw_only=True):
    rope_parameters: TwoRopes = TwoRopes()
    compress_rope_theta: float = 160000.0
    head_dim: Size = 512
    qk_rope_head_dim: Size = 64
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    moe_intermediate_size: Size
    num_experts: int
    num_experts_per_tok: int
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: float = 1e-6
    # The kinds of layer, as published and then as transformers writes them.
    compress_ratios: tuple[int, ...] = ()
    num_hash_layers: int = 3
    layer_types: tuple[str, ...] = ()
    compress_rates: dict[str, int] = {}
    mlp_layer_types: tuple[str, ...] = ()
    num_nextn_predict_layers: int = 1
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_noise_token_id: int = -1
    dspark_markov_rank: Size = 256
    dspark_n_routed_experts: Size | None = None
    dspark_num_experts_per_tok: Size | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        top_k = self.dspark_num_experts_per_tok or self.num_experts_per_tok
        if self.dspark_n_routed_experts and top_k > self.dspark_n_routed_experts:
            raise ValueError("dspark_num_experts_per_tok is more than dspark_n_routed_experts")

    @property
    def ratios(self) -> list[int]:
        """Each layer's compression ratio, in tokens for an entry; 0 where it has only its window."""
        rates = RATIOS | self.compress_rates
        ratios = [rates.get(kind, -1) for kind in self.layer_types] or list(self.compress_ratios)
        if len(ratios) < self.num_hidden_layers or min(ratios) < 0:
            raise StartupError("The config's compress_ratios or layer_types do not describe every layer.")
        return ratios[: self.num_hidden_layers]

    @property
    def ropes(self) -> tuple[RopeConfig, RopeConfig]:
        """For layers with only a window, and for the rest. Neither scales the vectors that it rotates."""
        given = self.rope_parameters
        stretched = replace(given, rope_theta=self.compress_rope_theta, attention_factor=1.0)
        return given.main or RopeConfig(given.rope_theta), given.compress or stretched

    @property
    def dspark_layers(self) -> int:
        """V4's releases with DSpark have three, though they say 1 in `num_nextn_predict_layers`."""
        return 3

    @property
    def for_dspark(self) -> Self:
        experts, top_k = self.dspark_n_routed_experts, self.dspark_num_experts_per_tok
        return replace(
            self,
            num_experts=experts or self.num_experts,
            num_experts_per_tok=top_k or self.num_experts_per_tok,
        )

    def is_indexed(self, layer: int) -> bool:
        return (
            self.layer_types[layer] == INDEXED if self.layer_types else self.ratios[layer] == RATIOS[INDEXED]
        )

    def is_hashed(self, layer: int) -> bool:
        return (
            self.mlp_layer_types[layer] == "hash_moe"
            if self.mlp_layer_types
            else layer < self.num_hash_layers
        )


class DeepseekV4(Model):
    config_class: ClassVar[type[ModelConfig]] = DeepseekV4Config
    page_multiple = 128
    unit_queries: ClassVar[bool] = True
    lagging_mixes: ClassVar[bool] = False
    taps_are_inputs: ClassVar[bool] = False  # `dspark_target_layer_ids` means what enters those layers
    window_format: ClassVar[str] = "v4"
    # From the published names, and from those that transformers writes, to the ones used here.
    tensor_aliases = (
        (r"^(model\.)?embed(_tokens)?\.", "model.embed_tokens."),
        (r"^head\.", "lm_head."),
        (r"^(layers\.|norm\.|hc_head)", r"model.\1"),
        (r"hc_head\.hc_", "hc_head_"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
        (r"shared_experts\.w1\.", "shared_experts.gate_proj."),
        (r"shared_experts\.w2\.", "shared_experts.down_proj."),
        (r"shared_experts\.w3\.", "shared_experts.up_proj."),
        (r"markov_w1\.", "embed."),
        (r"markov_w2\.", "head."),
    )

    def __init__(self, config: DeepseekV4Config, build: Builder) -> None:
        model, hidden_size = build / "model", config.hidden_size
        self.config, self.ratios = config, config.ratios
        self.ropes = [
            build_rope(build, rope, config.qk_rope_head_dim, interleaved=True) for rope in config.ropes
        ]
        self.mhc = MhcRule(
            config.hc_mult, hidden_size, config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters,
            self.lagging_mixes,
        )  # fmt: skip
        self.heads = WindowHeads(
            config.num_attention_heads, config.q_lora_rank, config.o_groups, config.o_lora_rank,
            config.sliding_window, self.unit_queries,
        )  # fmt: skip
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, hidden_size)
        layers = build.layers(lambda i: self.layer(model / "layers" / i, i), config.num_hidden_layers)
        self.decoder = Decoder(layers, self.mhc.final(model), build.meshes.tensor, config.hc_mult)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)
        for unused in UNUSED_TENSORS:
            build.source.skip(unused)

    def build_draft_head(self, build: Builder) -> DraftHead | BlockDraftHead | None:
        if not self.config.num_nextn_predict_layers:
            return None
        if self.config.dspark_target_layer_ids:
            return DsparkHead(self, build) if build.source.has("mtp.0.main_norm.weight") else None
        stored = build.source.has("mtp.0.enorm.weight") and not self.lagging_mixes  # V4.1 has only DSpark
        return DeepseekV4MtpHead(self, build) if stored else None

    def layer(self, build: Builder, index: int) -> DecoderLayer:
        config, ratio = self.config, self.ratios[index]
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        row = self.row(config.head_dim, self.window_format, stretched=ratio > 0)
        compressed_kv = self.compressed_kv(build / "attn", index) if ratio else None
        attention = CompressedSparseAttention(
            build / "attn", hidden_size, self.heads, row, eps, compressed_kv
        )
        return self.around(build, attention, config, config.is_hashed(index))

    def around(
        self, build: Builder, attention: Sublayer, config: DeepseekV4Config, hashed: bool = False
    ) -> DecoderLayer:
        """The layer with this attention, and the experts that `config` describes."""
        mlp = _experts(config, build / "ffn", hashed)
        return DecoderLayer(self.mhc.block(build, "attn", attention), self.mhc.block(build, "ffn", mlp))

    def row(self, dim: int, compact: str, stretched: bool = True) -> RowShape:
        return RowShape(dim, self.ropes[stretched], dim - self.config.qk_rope_head_dim, compact)

    def compressed_kv(self, build: Builder, layer: int) -> CompressedKv:
        """One GEMM serves both compressors and the indexer's head weights."""
        config, indexed = self.config, self.config.is_indexed(layer)
        heads = IndexHeads(config.index_n_heads, config.index_topk, config.q_lora_rank)
        pools = [
            (build / "compressor", self.row(config.head_dim, "v4"), config.index_topk if indexed else None)
        ]
        if indexed:
            pools.append(
                (build / "indexer" / "compressor", self.row(config.index_head_dim, "index-fp8"), None)
            )
        compressors, weights = [], []
        for owner, row, top_k in pools:
            norm = owner.tensor("norm.weight", row.dim)
            entries = EntryPool(owner, row, self.ratios[layer], norm, config.rms_norm_eps, top_k=top_k)
            compressors.append(Compressor(owner, entries, overlap=indexed, biased=True, writes=True))
            weights += compressor_weights(owner, config.hidden_size, row.dim, overlap=indexed)
        indexer = wq_b = None
        if indexed:
            indexer = LightningIndexer(build / "indexer", heads, compressors[1].entries)
            wq_b = index_queries(build / "indexer", heads, config.index_head_dim)
            weights.append(head_weights(build / "indexer", config.hidden_size, heads))
        project = linear(build, *weights, float32_output=True)

        def prepare(x: Activations, batch: Batch) -> Tensor:
            rest = project(x)
            for compressor in compressors:
                own, rest = rest.tensor_split([compressor.input_width], dim=1)
                compressor.write(own, batch)
            return rest

        return CompressedKv(compressors[0].entries, prepare, indexer, wq_b)


class HashedExperts(MixtureOfExperts):
    """Each token's id names its experts. The router gives only their weights."""

    def __init__(
        self,
        build: Builder,
        route: Router,
        width: int,
        shared: SharedExpert,
        limit: float | None,
        table: Tensor,
    ) -> None:
        super().__init__(build, route, width, shared, limit)
        self.table = table

    def chosen(self, batch: Batch) -> Tensor:
        return embedding(batch.token_ids, self.table)


def _hash_table(config: DeepseekV4Config, build: Builder) -> Tensor:
    table = build.tensor("tid2eid", config.vocab_size, config.num_experts_per_tok, dtype=torch.int32)
    if not table.is_meta:
        ordered = table.sort(dim=1).values
        if ordered.min() < 0 or ordered.max() >= config.num_experts or not ordered.diff().all():
            raise StartupError(
                f"{build.name('tid2eid')} must give each token different experts of the model."
            )
    return table


def _experts(config: DeepseekV4Config, build: Builder, hashed: bool) -> Sublayer:
    hidden_size, width, limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit or None
    rule = RoutingRule(config.num_experts_per_tok, config.scoring_func, scale=config.routed_scaling_factor)
    route = router(build / "gate", config.num_experts, hidden_size, rule, None if hashed else "bias")
    shared = GatedMlp(build / "shared_experts", hidden_size, width, limit).partial
    if hashed:
        build.source.skip(build.name("gate.bias"))  # the vision model ships one, which it does not use
        return HashedExperts(
            build / "experts", route, width, shared, limit, _hash_table(config, build / "gate")
        )
    return MixtureOfExperts(build / "experts", route, width, shared, limit)
