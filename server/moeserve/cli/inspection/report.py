"""What `moeserve inspect` finds out. `Report` is also its JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from moeserve.checkpoint.hub import fetch_metadata
from moeserve.checkpoint.shards import has_weights
from moeserve.cli.inspection.cards import Card
from moeserve.cli.inspection.preview import Preview, preview
from moeserve.config import Settings
from moeserve.engine.startup.hardware import forced_kernels
from moeserve.engine.startup.sizing import Costs
from moeserve.errors import StartupError
from moeserve.loader.model_loader import ModelLoader
from moeserve.loader.splits import layout_meshes
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target

# An allowance for the CUDA context, a step's activations and the captured graphs.
WORKING_BYTES = 4 * 2**30
# A layout fits if it has room for a sequence of this length, unless --max-model-len says another.
USUAL_CONTEXT = 32_768
GPU_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
SIZE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "kv_lora_rank",
    "num_experts",
    "num_experts_per_tok",
    "vocab_size",
)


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
    """Of the rank that holds most."""

    layout: ParallelLayout
    weight_bytes: int
    cache_bytes_per_token: float
    state_bytes_per_sequence: int
    cache_bytes: int  # what is left of the GPU
    cache_tokens: int
    fits: bool


class Format(msgspec.Struct):
    modules: str
    format: str
    count: int


class KernelChoice(msgspec.Struct):
    operation: str
    shape: str
    layers: int
    kernel: str
    declined: dict[str, str]


class Report(msgspec.Struct, kw_only=True):
    version: int = 1
    model: str
    model_type: str
    sizes: dict[str, Any]
    max_length: int
    parameters: int
    active_parameters: int  # those that one token uses
    host_table_bytes: int  # once for each node
    quantization: str
    formats_from: str  # "tensors", or "config" where the weights are not at hand
    formats: list[Format]
    gpu: str
    gpu_bytes: int
    kernels: list[KernelChoice]
    context: int  # the length that a layout must have room for
    memory: RankMemory
    smallest: RankMemory | None


def inspect(settings: Settings, card: Card) -> Report:
    return _Inspection(settings, card).report()


class _Inspection:
    def __init__(self, settings: Settings, card: Card) -> None:
        model, drafts = settings.model, settings.runner.speculative_config
        folder = fetch_metadata(model.model, model.revision, model.download_dir)
        self._settings, self._card = settings, card
        self._from_tensors = model.load_format != "dummy" and has_weights(folder)
        self._blueprint = ModelLoader(
            replace(model, model=str(folder), load_format="auto" if self._from_tensors else "dummy"),
            settings.cache.block_size,
            settings.cache.kv_cache_dtype != "auto",
            drafts.num_speculative_tokens if drafts else 0,
            settings.runner.needs_draft_head,
        )
        self._target = Target(
            torch.device("meta"),
            torch.float32 if model.dtype == "float32" else torch.bfloat16,
            card.capability,
            card.num_sms,
            quantize_activations=model.activation_quantization != "none",
            deterministic=settings.runner.deterministic,
        )
        chosen = model.max_model_len not in (None, -1)
        self._context = (
            self._blueprint.max_length if chosen else min(self._blueprint.max_length, USUAL_CONTEXT)
        )
        self._usable = int(card.memory_bytes * settings.cache.gpu_memory_utilization) - WORKING_BYTES

    def report(self) -> Report:
        blueprint, parallel = self._blueprint, self._settings.parallel
        layout = ParallelLayout(
            parallel.data_parallel_size, parallel.tensor_parallel_size, parallel.enable_expert_parallel
        )
        blueprint.check_split(layout.tensor_parallel_size, layout.expert_size)
        rank = self._preview(layout)
        values, tally = blueprint.checkpoint.values, rank.tally
        parameters = sum(tally.parameters.values())
        formats = Counter((re.sub(r"\.\d+\.", ".*.", name), format) for name, format in tally.formats.items())
        idle_share = 1 - values["num_experts_per_tok"] / values["num_experts"]
        return Report(
            model=self._settings.model.model,
            model_type=blueprint.checkpoint.model_type,
            sizes={key: values[key] for key in SIZE_KEYS if key in values},
            max_length=blueprint.checkpoint.max_length,
            parameters=parameters,
            active_parameters=parameters - round(sum(tally.expert_parameters.values()) * idle_share),
            host_table_bytes=rank.host_bytes,
            quantization=blueprint.quantization.method
            + " while loading" * blueprint.quantization.while_loading,
            formats_from="tensors" if self._from_tensors else "config",
            formats=[Format(modules, format, count) for (modules, format), count in formats.items()],
            gpu=self._card.name,
            gpu_bytes=self._card.memory_bytes,
            kernels=[
                KernelChoice(
                    choice.operation, choice.shape, choice.layers, choice.kernel.name, choice.declined
                )
                for choice in rank.selector.choices.values()
            ],
            context=self._context,
            memory=self._memory(layout, rank),
            smallest=self._smallest(rank if layout.gpus == 1 else self._preview(ParallelLayout())),
        )

    def _preview(self, layout: ParallelLayout) -> Preview:
        """The last rank is the one that takes what an uneven split of the experts leaves over."""
        meshes = layout_meshes(layout.tensor_parallel_size, layout.expert_size, last=True)
        return preview(self._blueprint, Selector(self._target, forced_kernels(self._settings)), meshes)

    def _memory(self, layout: ParallelLayout, rank: Preview) -> RankMemory:
        costs, weights = Costs.of(rank.loaded.pools), rank.weight_bytes
        per_token = costs.page / rank.loaded.page_size
        left = max(self._usable - weights, 0)
        tokens = int(max(left - costs.slot, 0) / max(per_token, 1))
        return RankMemory(layout, weights, per_token, costs.slot, left, tokens, tokens >= self._context)

    def _smallest(self, alone: Preview) -> RankMemory | None:
        whole = self._memory(ParallelLayout(), alone)
        if whole.fits:
            return whole
        for layout in _shared_layouts():
            if whole.weight_bytes > layout.gpus * self._usable:
                continue
            try:
                memory = self._memory(layout, self._preview(layout))
            except StartupError:  # the model cannot be split this way
                continue
            if memory.fits:
                return memory
        return None


def _shared_layouts() -> Iterator[ParallelLayout]:
    """Fewest GPUs first; then least tensor parallelism, which costs a collective in every layer."""
    for gpus in GPU_COUNTS[1:]:
        yield from (ParallelLayout(gpus // tensor, tensor, True) for tensor in GPU_COUNTS if tensor <= gpus)
        yield ParallelLayout(1, gpus)
