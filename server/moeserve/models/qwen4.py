"""Qwen4-Exp (Qwen3.8-Flash-Next) and Qwen4-MoE: Qwen3.5 with sparse attention, four streams and n-grams."""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from moeserve.layers.attention.block_sparse import BlockIndexShape, BlockSparseAttention
from moeserve.layers.attention.gated import GatedProjections
from moeserve.layers.attention.gated_delta_net import GatedDeltaNet
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.decoder import Decoder, DecoderBlock, DecoderLayer, Sublayer
from moeserve.layers.linear import linear
from moeserve.layers.ngram_embedding import NgramRows, primes_from
from moeserve.layers.residual.gated_hc import GatedConnection, GatedHcShape
from moeserve.layers.rings import RingSnapshots
from moeserve.layers.vocabulary import Embedding, OutputHead
from moeserve.models.base import DraftHead, Model
from moeserve.models.heads.qwen4_mtp import Qwen4MtpHead
from moeserve.models.qwen3_next import UNUSED_TENSORS, Qwen35, Qwen35Config, Size
from moeserve.models.vision.qwen import qwen_tower
from moeserve.models.vision.tower import Tower, VisionSettings
from moeserve_kernels.formats.activations import plain
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.compressor import COMPRESSION_PLANNER
from moeserve_kernels.ops.residual.causal_conv import CAUSAL_CONV, CausalConvSpec, ring_size
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_GATE, NGRAM_LOOKUP, NgramGateSpec
from moeserve_kernels.ops.residual.norm import NORM, NormSpec


class Qwen4Config(Qwen35Config, frozen=True, kw_only=True):
    attention_types: ClassVar[tuple[str, ...]] = (
        "full_attention",
        "indexed_attention",
        "qwen_sparse_attention",
    )

    indexer_n_heads: Size
    indexer_head_dim: Size
    indexer_budget: Size
    indexer_compress_ratio: Size
    indexer_kv_heads: Literal[1] = 1
    hc_count: Size = 4
    hc_lowrank: Size = 320
    ple_layer_ids: frozenset[Size] = frozenset()  # these count from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: Annotated[int, msgspec.Meta(ge=2)] = 3
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    eos_token_id: int | tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_compress_ratio must divide indexer_budget")
        if self.rotary_dims > self.indexer_head_dim:
            raise ValueError("indexer_head_dim is less than the channels that RoPE turns")
        if self.ple_layer_ids and self.eos_token_id == ():
            raise ValueError("its n-grams need an eos_token_id")

    @property
    def streams(self) -> GatedHcShape:
        return GatedHcShape(self.hc_count, self.hidden_size, self.hc_lowrank, self.rms_norm_eps)

    @property
    def index(self) -> BlockIndexShape:
        block = self.indexer_compress_ratio
        return BlockIndexShape(
            self.indexer_n_heads, self.indexer_head_dim, block, self.indexer_budget // block
        )


class Qwen4(Model):
    config_class = Qwen4Config
    tensor_aliases = Qwen35.tensor_aliases

    def __init__(self, config: Qwen4Config, build: Builder) -> None:
        model, rope = build / "model", config.rope(build)
        self.config, self.rope = config, rope
        self.embed = Embedding(model / "embed_tokens", config.vocab_size, config.hidden_size)
        layers = build.layers(
            lambda i: _layer(config, model / "layers" / i, i, rope), config.num_hidden_layers
        )
        self.decoder = self.stack(model, layers)
        self.head = OutputHead(build, "lm_head", self.embed, config.tie_word_embeddings)
        for unused in UNUSED_TENSORS:
            build.source.skip(unused)

    def build_tower(self, build: Builder, settings: VisionSettings) -> Tower | None:
        look_back = self.config.indexer_compress_ratio - 1  # a block's key takes its first token's RoPE
        return qwen_tower(build, settings, self.rope, self.config.rope_parameters, look_back)

    def stack(self, build: Builder, layers: Sequence[DecoderLayer]) -> Decoder:
        final = GatedConnection(build / "hyper_connection_mixer", self.config.streams, writes=False)
        return Decoder(layers, final, build.meshes.tensor, self.config.hc_count)

    def build_draft_head(self, build: Builder) -> DraftHead | None:
        if not self.config.has_draft_head(build):
            return None
        return Qwen4MtpHead(self, build, _layer(self.config, build / "mtp.layers.0", None, self.rope))


def _layer(config: Qwen4Config, build: Builder, index: int | None, rope: Rope) -> DecoderLayer:
    """`index` is None for the draft head's."""

    def block(name: str, sublayer: Sublayer) -> DecoderBlock:
        return DecoderBlock(GatedConnection(build / name, config.streams, sublayer.input_format), sublayer)

    hidden_size, eps, tables = config.hidden_size, config.rms_norm_eps, sorted(config.ple_layer_ids)
    number = 0 if index is None else index + 1
    ngrams = Ngrams(config, build / "ple", tables.index(number)) if number in tables else None
    attention: Sublayer
    if index is not None and config.is_recurrent(index):
        attention = GatedDeltaNet(build / "linear_attn", hidden_size, config.delta, eps)
    else:
        projections = GatedProjections(build / "self_attn", hidden_size, config.heads, rope, eps)
        attention = BlockSparseAttention(build / "self_attn", hidden_size, config.index, projections)
    experts = config.mlp(build / "mlp", index)
    return DecoderLayer(
        block("attn_hyper_connection", attention), block("mlp_hyper_connection", experts), ngrams
    )


class Ngrams:
    """Adds the rows of each token's hashed n-grams to the streams, gated, and then their convolution."""

    def __init__(self, config: Qwen4Config, build: Builder, table_number: int) -> None:
        shape, self.length, ends = config.streams, config.ngram_size, config.eos_token_id
        end_token = ends if isinstance(ends, int) else ends[0]
        heads, dim = (self.length - 1) * config.heads_per_ngram, config.ple_embed_dim or shape.hidden_size
        primes = list(islice(primes_from(config.ngram_vocab_size_base), (table_number + 1) * heads))[-heads:]
        rows = sum(primes) + -sum(primes) % config.make_ngram_vocab_size_divisible_by
        table, width, taps = (
            build / "ple_embedding",
            shape.count * shape.hidden_size,
            config.ple_conv_kernel_size,
        )
        multipliers = table.tensor("layer_multipliers", self.length, dtype=torch.int64)
        self.hash = NgramRows(build, multipliers, primes, end_token, ends_text=True)
        build.source.skip(table.name("ngram_heads_*"))  # the primes and their sums
        self.lookup = build.kernel(
            NGRAM_LOOKUP, build.source.host_table(table.name("ngram_embedding"), (rows, dim // heads))
        )
        self.project = linear(
            build, build.weight("key_proj", width, dim), build.weight("value_proj", shape.hidden_size, dim)
        )
        gains = shape.gains(build, "norm_key") * shape.gains(build, "norm_query")
        self.gate = build.kernel(NGRAM_GATE, NgramGateSpec(gains, shape.eps))
        self.norm = build.kernel(NORM, NormSpec(torch.ones_like(gains[0]), shape.eps))
        # Each stream has its own gains, which the convolution applies for the norm.
        by_channel = (
            shape.gains(build, "norm_conv").view(-1, 1) * build.tensor("conv1d.weight", width, 1, taps)[:, 0]
        )
        spec = CausalConvSpec(by_channel.T.contiguous(), self.length, build.max_drafts)
        self.conv = build.kernel(CAUSAL_CONV, spec)
        self.planner = build.kernel(COMPRESSION_PLANNER, config.index.block)  # shared with the indexers
        ring = ring_size(taps, build.max_drafts, dilation=self.length), width
        pool = SlotPool(build.name("recent"), ring, build.target.dtype)
        self.rings, self.save = build.declare(pool), RingSnapshots(build, pool, shape.count)

    def __call__(self, streams: Tensor, batch: Batch) -> None:
        gated = torch.zeros_like(streams)
        self.gate(streams, self.project(self.lookup(self.hash(batch))), into=gated)
        rings = batch.caches[self.rings]
        normed = plain(self.norm(gated.flatten(0, 1))).view(len(gated), -1)
        self.conv(streams.flatten(1), gated.flatten(1), normed, rings, batch.plan(self.planner).runs)
        self.save(normed, batch)
