"""DeepSeek V4.1: V4, with compressed caches and top-k ids shared between layers, and n-gram tables."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.attention.compressed_sparse import CompressedKv
from moeserve.layers.attention.compressor import Compressor, compressor_weights
from moeserve.layers.attention.indexer import (
    CompressedCache,
    IndexHeads,
    LightningIndexer,
    head_weights,
    index_queries,
)
from moeserve.layers.batch import Batch, in_image
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import DecoderLayer, SlidingLayers
from moeserve.layers.linear import linear
from moeserve.layers.moe import MixtureOfExperts
from moeserve.layers.ngram_embedding import NgramRows, primes_from
from moeserve.layers.norm import rms_norm
from moeserve.models.deepseek_v3 import Size
from moeserve.models.deepseek_v4 import DeepseekV4, DeepseekV4Config
from moeserve.models.vision.deepseek import DeepseekTower
from moeserve.models.vision.tower import Tower, VisionSettings
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.ops.moe.routing import ROUTER
from moeserve_kernels.ops.residual.ngram_embedding import NGRAM_GATE, NGRAM_LOOKUP, NgramGateSpec

SEED_STEP = 10007  # a layer's multipliers are drawn with this times its number as the seed


class DeepseekV41Config(DeepseekV4Config, frozen=True, kw_only=True):
    num_hash_layers: int = 0
    kv_source_layer_ids: tuple[int, ...]
    index_source_layer_ids: tuple[int, ...]
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Size = 2048
    candidate_block_size: Size = 8
    engram_layer_ids: tuple[int, ...] = ()
    engram_num_embeddings: tuple[int, ...] = ()
    engram_max_ngram_size: int = 4
    engram_vocab_size: Size = 16_000_000
    engram_n_heads: Size = 8
    engram_head_dim: Size = 256
    engram_pad_token_id: int = 2
    engram_compressed_vocab_size: Size = 99092

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.engram_num_embeddings) < len(self.engram_layer_ids):
            raise ValueError("engram_num_embeddings must give a size for each of engram_layer_ids")
        if self.engram_max_ngram_size < 2 or not 0 <= self.engram_pad_token_id < self.vocab_size:
            raise ValueError("engram_max_ngram_size or engram_pad_token_id is out of range")

    @property
    def dspark_layers(self) -> int:
        return self.num_nextn_predict_layers

    def index_heads(self, layer: int) -> IndexHeads:
        """One layer names candidate blocks, and the indexers after it choose only from those."""
        heads = self.index_n_heads, self.index_topk, self.q_lora_rank
        if not 0 <= self.candidate_source_layer_id <= layer:
            return IndexHeads(*heads)
        narrowed = layer > self.candidate_source_layer_id
        return IndexHeads(*heads, self.candidate_block_size, self.candidate_topk_blocks, narrowed)

    def check_sharing(self) -> None:
        """Each layer must find what it reuses: entries at its own ratio, and a top-k among those."""
        ratios, source, named = self.ratios, None, self.candidate_source_layer_id
        for layer, ratio in enumerate(ratios):
            writes, chooses = layer in self.kv_source_layer_ids, layer in self.index_source_layer_ids
            source = layer if writes else source
            lacks_entries = ratio and (source is None or ratios[source] != ratio)
            lacks_choice = (writes or layer == named) and not (ratio and chooses)
            if lacks_entries or lacks_choice or (writes and 0 <= named < layer):
                raise StartupError(
                    f"The config's source layers leave layer {layer} without entries or a choice."
                )


class KvSource:
    """The entries and index keys that one layer writes, for itself and the layers above it."""

    def __init__(self, model: "DeepseekV41", build: Builder, ratio: int) -> None:
        config, compressor, indexer = model.config, build / "compressor", build / "indexer"
        hidden_size, dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        self.entries = CompressedCache(
            compressor, model.row(dim, "v4.1-fp4"), ratio, None, eps, top_k=config.index_topk
        )
        self.compress = Compressor(compressor, self.entries) if ratio > 1 else None
        if self.compress:
            self.project = linear(
                compressor, *compressor_weights(compressor, hidden_size, dim), float32_output=True
            )
        else:
            self.project = linear(compressor, compressor.weight("wkv", dim, hidden_size))
        self.norm = rms_norm(compressor / "norm", dim, eps)
        key = model.row(config.index_head_dim, "index-fp8")
        self.wk = linear(indexer, indexer.weight("wk", key.dim, dim))
        self.keys = CompressedCache(indexer, key, ratio, indexer.tensor("k_norm.weight", key.dim), eps)

    def write(self, x: Activations, batch: Batch) -> None:
        projected = self.project(x)
        entry = plain(self.norm(self.compress(projected, batch) if self.compress else projected))
        self.entries.write(entry, batch)
        self.keys.write(self.wk(entry), batch)


class Engram:
    """Looks up the n-grams that end at each token, and adds what it finds to the streams that it matches."""

    def __init__(self, config: DeepseekV41Config, build: Builder, layer: int, classes: Tensor) -> None:
        number, self.length = config.engram_layer_ids.index(layer), config.engram_max_ngram_size
        heads, hidden_size, streams = (
            (self.length - 1) * config.engram_n_heads,
            config.hidden_size,
            config.hc_mult,
        )
        primes = list(islice(primes_from(config.engram_vocab_size), number * heads, (number + 1) * heads))
        if sum(primes) > (rows := config.engram_num_embeddings[number]):
            raise StartupError(
                f"The config's engram_num_embeddings must be at least {sum(primes)}, not {rows}."
            )
        # Odd, and small enough that a product with any class fits 63 bits.
        bound = max((2**63 - 1) // config.engram_compressed_vocab_size // 2, 1)
        drawn = np.random.default_rng(SEED_STEP * layer).integers(bound, size=self.length, dtype=np.int64)
        self.hash = NgramRows(
            build, (2 * drawn + 1).tolist(), primes, config.engram_pad_token_id, classes=classes
        )
        self.look_up = build.kernel(
            NGRAM_LOOKUP, build.source.host_table(build.name("embed"), (rows, config.engram_head_dim))
        )
        self.wkv = linear(
            build, build.weight("wkv", (streams + 1) * hidden_size, heads * config.engram_head_dim)
        )
        weight = build.tensor("q_weight", streams, hidden_size) * build.tensor(
            "k_weight", streams, hidden_size
        )
        self.gate = build.kernel(NGRAM_GATE, NgramGateSpec(weight, config.rms_norm_eps))

    def __call__(self, streams: Tensor, batch: Batch) -> None:
        images = None if batch.image_spans is None else batch.plan(in_image, self.length)
        found = self.wkv(self.look_up(self.hash(batch, barred=images)))
        if images is not None:  # an image's own tokens get a value of zero
            found[:, -streams.shape[-1] :].masked_fill_(images[:, :1], 0)
        self.gate(streams, found)


class DeepseekV41(DeepseekV4):
    config_class = DeepseekV41Config
    config: DeepseekV41Config
    page_multiple = 64
    unit_queries = False
    lagging_mixes = True
    taps_are_inputs = True
    window_format = "v4.1"

    def __init__(self, config: DeepseekV41Config, build: Builder) -> None:
        config.check_sharing()
        self.sources: list[KvSource] = []
        self.indexers: list[LightningIndexer] = []
        if config.engram_layer_ids:
            self.classes = torch.tensor(
                _token_classes(config, build.source.tokenizer_file), device=build.target.device
            )
        super().__init__(config, build)
        first = max(config.kv_source_layer_ids, default=0) + 1
        reach = 1 + (config.num_hidden_layers - first) * (config.sliding_window - 1)
        if first < config.num_hidden_layers:
            self.decoder = replace(self.decoder, sliding=SlidingLayers(first, reach))

    def build_tower(self, build: Builder, settings: VisionSettings) -> Tower | None:
        if not build.source.has("vision.patch_embed.proj.weight"):
            return None
        for index, layer in enumerate(self.decoder.layers):
            moe = layer.mlp.sublayer
            assert isinstance(moe, MixtureOfExperts)
            bias = build.tensor(f"model.layers.{index}.ffn.gate.bias_vl", self.config.num_experts)
            moe.route_images = build.kernel(ROUTER, replace(moe.route.spec, bias=bias))
        return DeepseekTower(build, settings, look_back=self.config.engram_max_ngram_size - 1)

    def layer(self, build: Builder, index: int) -> DecoderLayer:
        layer = super().layer(build, index)
        if index not in self.config.engram_layer_ids:
            return layer
        return replace(layer, inject=Engram(self.config, build / "engram", index, self.classes))

    def compressed_kv(self, build: Builder, layer: int) -> CompressedKv:
        config, writes = self.config, layer in self.config.kv_source_layer_ids
        if writes:
            self.sources.append(KvSource(self, build, self.ratios[layer]))
        source, heads = self.sources[-1], config.index_heads(layer)
        if layer not in config.index_source_layer_ids:
            return CompressedKv(source.entries, None, self.indexers[-1])
        indexer = build / "indexer"
        self.indexers.append(LightningIndexer(indexer, heads, source.keys))
        weights_proj = linear(indexer, head_weights(indexer, config.hidden_size, heads), float32_output=True)

        def prepare(x: Activations, batch: Batch) -> Tensor:
            if writes:
                source.write(x, batch)
            return weights_proj(x)

        return CompressedKv(
            source.entries, prepare, self.indexers[-1], index_queries(indexer, heads, config.index_head_dim)
        )


def _token_classes(config: DeepseekV41Config, tokenizer_file: Path | None) -> list[int]:
    """Tokens whose text differs only in case, accents or spacing share a class, numbered in order."""
    expected = config.engram_compressed_vocab_size
    if tokenizer_file is None:  # dummy weights
        return [token % expected for token in range(config.vocab_size)]
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(
            f"This model's n-gram tables need its tokenizer, {tokenizer_file}: {error}."
        ) from None
    steps = normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()
    fold, trim = normalizers.Sequence(list(steps)).normalize_str, normalizers.Strip().normalize_str

    def key(token: int, text: str) -> str:
        if "\ufffd" in text:  # part of a character
            return str(tokenizer.id_to_token(token))
        folded = re.sub(r"[ \t\r\n]+", " ", fold(text))
        return (folded if folded == " " else trim(folded)) or text

    texts = tokenizer.decode_batch(
        [[token] for token in range(tokenizer.get_vocab_size())], skip_special_tokens=False
    )
    numbers: dict[str, int] = {}
    classes = [numbers.setdefault(key(token, text), len(numbers)) for token, text in enumerate(texts)]
    if len(numbers) != expected:
        raise StartupError(
            f"{tokenizer_file} gives {len(numbers)} classes of token, but the config says {expected}."
        )
    return classes + [0] * (config.vocab_size - len(classes))
