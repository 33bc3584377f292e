"""DeepSeek V3.2: V3, with each token's attention limited to the rows that an indexer chooses."""

from moeserve.layers.attention.indexer import CompressedCache, IndexHeads, LightningIndexer, RowShape
from moeserve.layers.attention.mla import LATENT_EPS, LatentAttention
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Sublayer
from moeserve.layers.linear import linear
from moeserve.models.deepseek_v3 import DeepseekV3, DeepseekV3Config, Size
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.mla import RowLists


class DeepseekV32Config(DeepseekV3Config, frozen=True, kw_only=True):
    q_lora_rank: Size = 1536
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 2048
    mlp_layer_types: tuple[str, ...] = ()

    def is_dense(self, layer: int) -> bool:
        listed = layer < len(self.mlp_layer_types)
        return self.mlp_layer_types[layer] == "dense" if listed else super().is_dense(layer)


class IndexedAttention(LatentAttention):
    def __init__(self, build: Builder, config: DeepseekV32Config, rope: Rope) -> None:
        hidden_size, dim, indexer = config.hidden_size, config.index_head_dim, build / "indexer"
        super().__init__(build, hidden_size, config.heads, rope, config.softmax_scale, config.index_topk)
        self.wk = linear(indexer, indexer.weight("wk", dim, hidden_size))
        # Unlike the layer, its indexer turns the first channels, and pairs them across halves.
        shape = RowShape(dim, Rope(rope.table, interleaved=False), 0, "index-fp8")
        weight, bias = indexer.tensor("k_norm.weight", dim), indexer.tensor("k_norm.bias", dim)
        self.keys = CompressedCache(indexer, shape, 1, weight, LATENT_EPS, bias)
        heads = IndexHeads(config.index_n_heads, config.index_topk, config.q_lora_rank)
        self.choose = LightningIndexer(indexer, hidden_size, heads, self.keys)

    def fill(self, x: Activations, batch: Batch) -> None:
        super().fill(x, batch)
        self._write_keys(x, batch)

    def select(self, x: Activations, query_latent: Activations, batch: Batch) -> RowLists:
        self._write_keys(x, batch)
        return self.choose(x, query_latent, batch).lists

    def _write_keys(self, x: Activations, batch: Batch) -> None:
        self.keys.write(self.wk(x), batch)


class DeepseekV32(DeepseekV3):
    config_class = DeepseekV32Config
    config: DeepseekV32Config

    def attention(self, build: Builder) -> Sublayer:
        return IndexedAttention(build, self.config, self.rope)
