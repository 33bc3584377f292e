"""DeepSeek V3.2 and GLM-5: V3, with each token's attention limited to the rows that an indexer chooses."""

from typing import Literal

from torch import Tensor

from moeserve.layers.attention.indexer import (
    CompressedCache,
    IndexHeads,
    LightningIndexer,
    RowShape,
    carried_top_k,
    head_weights,
    index_queries,
)
from moeserve.layers.attention.mla import LATENT_EPS, LatentAttention, beside
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Sublayer
from moeserve.layers.linear import linear
from moeserve.models.deepseek_v3 import DeepseekV3, DeepseekV3Config, Size
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope


class DeepseekV32Config(DeepseekV3Config, frozen=True, kw_only=True):
    q_lora_rank: Size = 1536
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    indexer_rope_interleave: bool = False
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] = ()
    # Three ways to say which layers reuse the latest indexer's top-k. The first that is given decides.
    indexer_types: tuple[Literal["full", "shared"], ...] = ()
    index_topk_pattern: str | tuple[Literal["full", "shared", "F", "S"], ...] = ()
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = self.indexer_types or self.index_topk_pattern
        if 0 < len(listed) < self.num_hidden_layers or set(listed) - {"full", "shared", "F", "S"}:
            raise ValueError("indexer_types or index_topk_pattern must say full or shared for each layer")
        if not self.has_indexer(0):
            raise ValueError("the first layer needs an indexer of its own")

    def has_indexer(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers:  # the draft head
            return True
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def is_dense(self, layer: int) -> bool:
        listed = layer < len(self.mlp_layer_types)
        return self.mlp_layer_types[layer] == "dense" if listed else super().is_dense(layer)


class GlmConfig(DeepseekV32Config, frozen=True, kw_only=True):
    rms_norm_eps: float = 1e-5
    n_group: Size | None = 1
    topk_group: Size | None = 1
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    index_n_heads: Size = 32
    indexer_rope_interleave: bool = True


class IndexedAttention(LatentAttention):
    def __init__(self, build: Builder, config: DeepseekV32Config, rope: Rope) -> None:
        hidden_size, dim, indexer = config.hidden_size, config.index_head_dim, build / "indexer"
        heads = IndexHeads(config.index_n_heads, config.index_topk, config.q_lora_rank)
        projections = indexer.weight("wk", dim, hidden_size), index_queries(indexer, heads, dim)
        super().__init__(
            build, hidden_size, config.heads, rope, config.softmax_scale, config.index_topk, projections
        )
        self.index_width = heads.count * dim
        # Unlike the layer, its indexer rotates the first channels, and may pair them differently.
        shape = RowShape(dim, Rope(rope.table, config.indexer_rope_interleave), 0, "index-fp8")
        weight, bias = indexer.tensor("k_norm.weight", dim), indexer.tensor("k_norm.bias", dim)
        self.keys = CompressedCache(indexer, shape, 1, weight, LATENT_EPS, bias)
        self.weights_proj = linear(indexer, head_weights(indexer, hidden_size, heads), float32_output=True)
        self.indexer = LightningIndexer(indexer, heads, self.keys)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        """The index key and the heads' weights are made beside the GEMM that makes the queries."""
        self.keys.plan(batch)  # plans are made on the main stream
        query_latent, key, latent = self.project(x)

        def prepare() -> Tensor:
            self.keys.write(key, batch)
            return self.weights_proj(x)

        weights, join = beside(prepare, batch)
        queries, index = self.q_b_proj(self.q_norm(query_latent)).tensor_split([-self.index_width], dim=1)
        join()
        self.indexer(index, weights, batch)
        return self.output(queries, latent, batch, carried_top_k(batch))

    def fill(self, x: Activations, batch: Batch) -> None:
        _, key, latent = self.project(x)
        self.attend.append(latent, batch.caches[self.cache], batch)
        self.keys.write(key, batch)


class SharedIndexAttention(LatentAttention):
    """It has no indexer, and sees the rows that the latest one chose."""

    def __init__(self, build: Builder, config: DeepseekV32Config, rope: Rope) -> None:
        super().__init__(
            build, config.hidden_size, config.heads, rope, config.softmax_scale, config.index_topk
        )
        build.source.skip(build.name("indexer.*"))  # some checkpoints ship one for every layer

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        query_latent, latent = self.project(x)
        return self.output(self.q_b_proj(self.q_norm(query_latent)), latent, batch, carried_top_k(batch))


class DeepseekV32(DeepseekV3):
    config_class = DeepseekV32Config
    config: DeepseekV32Config

    def attention(self, build: Builder, layer: int) -> Sublayer:
        kind = IndexedAttention if self.config.has_indexer(layer) else SharedIndexAttention
        return kind(build, self.config, self.rope)


class Glm(DeepseekV32):
    config_class = GlmConfig
