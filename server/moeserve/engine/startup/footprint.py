"""What a layout would take of each GPU, found with no GPU and no weights, and the layout that follows."""

import dataclasses
from typing import NamedTuple

import msgspec
import torch
from msgspec.structs import replace

from moeserve.checkpoint.cuts import SplitBlockError
from moeserve.config import Settings
from moeserve.engine.startup.exchanges import ExchangeSelector
from moeserve.engine.startup.hardware import forced_kernels
from moeserve.engine.startup.sizing import Costs
from moeserve.loader.model_loader import ModelLoader
from moeserve.loader.preview import Preview, preview
from moeserve.loader.splits import layout_meshes
from moeserve.parallel.mesh import Group, Meshes
from moeserve.parallel.placement import Placement
from moeserve.parallel.records import given_placements
from moeserve.parallel.startup import redundant_experts
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target

# An allowance for the CUDA context, a step's activations and the captured graphs.
WORKING_BYTES = 4 * 2**30
# A layout fits if it has room for a sequence of this length, unless --max-model-len says another.
USUAL_CONTEXT = 32_768


class Card(NamedTuple):
    name: str
    memory_bytes: int
    capability: int
    num_sms: int


def local_card() -> Card | None:
    """The smallest of this machine's GPUs, so that all its ranks plan alike."""
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    cards = [Card(c.name, c.total_memory, 10 * c.major + c.minor, c.multi_processor_count) for c in found]
    return min(cards, key=lambda card: card.memory_bytes, default=None)


class ParallelLayout(msgspec.Struct, frozen=True):
    data_parallel_size: int = 1
    tensor_parallel_size: int = 1
    enable_expert_parallel: bool = False

    @property
    def gpus(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size

    @property
    def expert_size(self) -> int:
        return self.gpus if self.enable_expert_parallel else 1


class RankMemory(msgspec.Struct):
    """The memory of the rank that needs the most."""

    layout: ParallelLayout
    weight_bytes: int
    exchange_bytes: int  # for the tokens and sums that travel between ranks
    cache_bytes_per_token: float
    state_bytes_per_sequence: int
    cache_bytes: int  # what is left of the GPU
    cache_tokens: int
    fits: bool


class Footprints:
    def __init__(self, settings: Settings, loader: ModelLoader, card: Card) -> None:
        self._settings, self._loader = settings, loader
        self._previews: dict[tuple[int, int], Preview] = {}
        self._target = Target(
            torch.device("meta"),
            torch.float32 if settings.model.dtype == "float32" else torch.bfloat16,
            card.capability,
            card.num_sms,
            quantize_activations=settings.model.activation_quantization != "none",
            deterministic=settings.runner.deterministic,
            portable=settings.runner.kernel_backend == "portable",
        )
        chosen = settings.model.max_model_len not in (None, -1)
        self.context = loader.max_length if chosen else min(loader.max_length, USUAL_CONTEXT)
        self.usable_bytes = int(card.memory_bytes * settings.cache.gpu_memory_utilization) - WORKING_BYTES

    def preview(self, layout: ParallelLayout) -> Preview:
        sizes = layout.tensor_parallel_size, layout.expert_size
        if sizes not in self._previews:
            selector = ExchangeSelector(self._target, forced_kernels(self._settings))
            self._previews[sizes] = preview(self._loader, selector, self._fullest_rank(*sizes))
        return self._previews[sizes]

    def _fullest_rank(self, tensor_size: int, expert_size: int) -> Meshes:
        """The rank with the most experts and copies, and the last share of whatever is split unevenly."""
        meshes, parallel = layout_meshes(tensor_size, expert_size, last=True), self._settings.parallel
        if expert_size == 1:
            return meshes
        redundant = redundant_experts(self._settings, expert_size)
        placements = given_placements(parallel) if expert_size == parallel.world_size else None
        even = Placement.even(self._loader.checkpoint.values["num_experts"], expert_size)
        layers = placements.values() if placements else [even.with_spares(redundant)]
        rank = max(range(expert_size), key=lambda rank: sum(len(layer.held[rank]) for layer in layers))
        return dataclasses.replace(
            meshes, expert=Group(rank, expert_size), placements=placements, redundant=redundant
        )

    def memory(self, layout: ParallelLayout) -> RankMemory:
        rank = self.preview(layout)
        costs, weights = Costs.of(rank.loaded.pools), rank.weight_bytes
        per_token = costs.page / rank.loaded.page_size
        assert isinstance(rank.selector, ExchangeSelector)
        exchanges = rank.selector.exchange_bytes(
            self._settings, layout.tensor_parallel_size, layout.expert_size
        )
        left = max(self.usable_bytes - weights - exchanges, 0)
        tokens = int(max(left - costs.slot, 0) / max(per_token, 1))
        return RankMemory(
            layout, weights, exchanges, per_token, costs.slot, left, tokens, tokens >= self.context
        )


def choose_layout(settings: Settings, loader: ModelLoader, footprints: Footprints | None) -> ParallelLayout:
    """The one that the flags give. Without -ep or its --no- form, the experts are sharded if they must be.

    vLLM shards them under any -dp. Whole copies exchange no tokens, so they stay while they leave the cache
    as much memory as they take. Nodes may differ in their GPUs, so across nodes vLLM's rule holds.
    """
    parallel = settings.parallel
    copies = ParallelLayout(parallel.data_parallel_size, parallel.tensor_parallel_size)
    sharded = replace(copies, enable_expert_parallel=True)
    if not loader.has_experts:
        return copies
    if parallel.enable_expert_parallel is not None or copies.gpus == 1:
        return sharded if parallel.enable_expert_parallel else copies
    if copies.data_parallel_size > 1 and parallel.nnodes > 1:
        return sharded
    try:
        if footprints is None:  # only the cuts matter
            if copies.tensor_parallel_size > 1 and loader.quantization.rules:
                meta = Selector(Target(torch.device("meta")))
                preview(loader, meta, layout_meshes(copies.tensor_parallel_size, 1))
            return copies
        memory = footprints.memory(copies)
    except SplitBlockError:
        return sharded
    wanted = settings.cache.kv_cache_memory_bytes or memory.weight_bytes
    return (
        copies
        if copies.data_parallel_size == 1 or (memory.fits and memory.cache_bytes >= wanted)
        else sharded
    )


def settle_layout(settings: Settings, loader: ModelLoader | None = None) -> Settings:
    """The settings, with --enable-expert-parallel decided for this machine."""
    if settings.parallel.world_size == 1:
        return settings
    loader = loader or ModelLoader.of(settings)
    memory_matters = settings.parallel.data_parallel_size > 1 and settings.runner.device != "cpu"
    card = local_card() if memory_matters else None
    layout = choose_layout(settings, loader, card and Footprints(settings, loader, card))
    parallel = replace(settings.parallel, enable_expert_parallel=layout.enable_expert_parallel)
    return replace(settings, parallel=parallel)
