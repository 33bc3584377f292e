"""What `moeserve inspect` finds out. `InspectReport` is also its JSON."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from moeserve.checkpoint.cuts import SplitBlockError
from moeserve.config import Settings
from moeserve.config.runner import DraftSettings
from moeserve.engine.startup.footprint import Card, Footprints, ParallelLayout, RankMemory, choose_layout
from moeserve.errors import StartupError
from moeserve.loader.model_loader import ModelLoader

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


class Format(msgspec.Struct):
    modules: str
    format: str
    count: int


class ChosenKernel(msgspec.Struct):
    operation: str
    shape: str
    layers: int
    kernel: str
    declined: dict[str, str]


class InspectReport(msgspec.Struct, kw_only=True):
    version: int = 1
    model: str
    model_type: str
    sizes: dict[str, Any]
    max_length: int
    parameters: int
    active_parameters: int  # those that one token uses
    tower_parameters: int  # 0 if the model will read only text
    host_table_bytes: int  # once for each node
    quantization: str
    formats_from: str  # "tensors", or "config" where the weights are not at hand
    formats: list[Format]
    gpu: str
    gpu_bytes: int
    kernels: list[ChosenKernel]
    context: int  # the length that a layout must have room for
    memory: RankMemory
    smallest: RankMemory | None
    nnodes: int
    drafts: DraftSettings | None
    remarks: list[str]  # on flags that change nothing, or were taken in another sense


def inspect(settings: Settings, card: Card, remarks: list[str]) -> InspectReport:
    loader = ModelLoader.of(settings)
    footprints = Footprints(settings, loader, card)
    layout = choose_layout(settings, loader, footprints)
    try:
        rank = footprints.preview(layout)
    except SplitBlockError:
        loader.check_split(
            layout.tensor_parallel_size, layout.expert_size
        )  # it names the sizes that would work
        raise
    values, tally = loader.checkpoint.values, rank.tally
    parameters = sum(tally.parameters.values())
    prefixes = rank.loaded.tower.tensor_prefixes if rank.loaded.tower else ()
    tower = sum(count for name, count in tally.parameters.items() if name.startswith(prefixes))
    formats = Counter((re.sub(r"\.\d+\.", ".*.", name), format) for name, format in tally.formats.items())
    idle_share = 1 - values["num_experts_per_tok"] / values["num_experts"] if loader.has_experts else 0
    return InspectReport(
        model=settings.model.model,
        model_type=loader.checkpoint.model_type,
        sizes={key: values[key] for key in SIZE_KEYS if key in values},
        max_length=loader.checkpoint.max_length,
        parameters=parameters,
        active_parameters=parameters - tower - round(sum(tally.expert_parameters.values()) * idle_share),
        tower_parameters=tower,
        host_table_bytes=rank.host_bytes,
        quantization=loader.quantization.method + " while loading" * loader.quantization.while_loading,
        formats_from="tensors" if loader.catalog else "config",
        formats=[Format(modules, format, count) for (modules, format), count in formats.items()],
        gpu=card.name,
        gpu_bytes=card.memory_bytes,
        kernels=[
            ChosenKernel(choice.operation, choice.shape, choice.layers, choice.kernel.name, choice.declined)
            for choice in rank.selector.choices.values()
        ],
        context=footprints.context,
        memory=footprints.memory(layout),
        smallest=_smallest(footprints, loader.has_experts),
        nnodes=settings.parallel.nnodes,
        drafts=settings.runner.speculative_config,
        remarks=remarks,
    )


def _smallest(footprints: Footprints, has_experts: bool) -> RankMemory | None:
    whole = footprints.memory(ParallelLayout())
    if whole.fits:
        return whole
    for layout in _shared_layouts(has_experts):
        if whole.weight_bytes > layout.gpus * footprints.usable_bytes:
            continue
        try:
            memory = footprints.memory(layout)
        except StartupError:  # the model cannot be split this way
            continue
        if memory.fits:
            return memory
    return None


def _shared_layouts(has_experts: bool) -> Iterator[ParallelLayout]:
    """Fewest GPUs first; then least tensor parallelism, which costs a collective in every layer."""
    for gpus in GPU_COUNTS[1:]:
        if has_experts:
            yield from (ParallelLayout(gpus // size, size, True) for size in GPU_COUNTS if size <= gpus)
        yield ParallelLayout(1, gpus)
