"""From settings to a runner that is ready to serve: load, size, warm up, capture."""

import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from moeserve.checkpoint.hub import Progress
from moeserve.config import Settings
from moeserve.engine.loop import GPU_DRAFT_BUDGET
from moeserve.engine.runner.drafts import Drafter, MtpDrafter, NgramDrafter
from moeserve.engine.runner.phases import Machinery
from moeserve.engine.runner.roofline import Roofline, WeighingSelector, measure_bandwidth
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.runner.sizes import MIXED_TOKENS, GraphKey, decode_sizes, mixed_sizes
from moeserve.engine.startup import sizing, warmup
from moeserve.engine.startup.hardware import (
    choose_target,
    forced_kernels,
    kernel_table,
    warn_of_shortfalls,
)
from moeserve.engine.startup.memory import Memory, host_available
from moeserve.errors import StartupError
from moeserve.loader.model_loader import LoadedModel, load_model
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Capacity, StepPlan
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.batching import BATCHER, BatcherSpec
from moeserve_kernels.ops.step.ngram_draft import NGRAM_DRAFT, NgramDraftSpec
from moeserve_kernels.ops.step.sampling import SAMPLER, SamplerSpec

logger = logging.getLogger(__name__)

# An allowance for what each captured step keeps for itself: its launches, and its hidden states.
GRAPH_BYTES = 8 * 2**20


def build_runner(
    settings: Settings,
    folder: Path,
    meshes: Meshes,
    progress: Progress | None = None,
    target: Target | None = None,
) -> ModelRunner:
    """`target` replaces the one that the settings describe."""
    try:
        return _Startup(settings, meshes, target or choose_target(settings, folder, meshes.device)).run(
            folder, progress
        )
    except torch.OutOfMemoryError:
        raise StartupError(
            "The GPU ran out of memory while starting: free it, spread the model over more GPUs, or lower "
            "--max-num-batched-tokens, --max-num-seqs or the cache's size."
        ) from None
    except MemoryError:
        raise StartupError(
            "This machine ran out of memory while starting: lower --kv-cache-memory-bytes, "
            "--num-gpu-blocks-override or --max-num-seqs."
        ) from None


class _Startup:
    def __init__(self, settings: Settings, meshes: Meshes, target: Target) -> None:
        self._settings, self._meshes, self._device = settings, meshes, target.device
        self._on_gpu = target.device.type == "cuda"
        self._memory = Memory(target.device, settings.cache.gpu_memory_utilization, meshes.ranks_on_device)
        self._selector = WeighingSelector(target, forced_kernels(settings))
        self._drafts = settings.runner.speculative_config
        self._max_drafts = self._drafts.num_speculative_tokens if self._drafts else 0
        self._draft_budget = settings.scheduler.draft_token_budget or GPU_DRAFT_BUDGET
        self._log = logger.info if meshes.host.rank == 0 else logger.debug

    def run(self, folder: Path, progress: Progress | None) -> ModelRunner:
        began, meshes = time.monotonic(), self._meshes
        bandwidth = measure_bandwidth(self._device)
        loaded = self._load(folder, progress)
        machinery = _machinery(loaded, self._selector, self._settings)
        self._log(
            "Loaded and self-checked in %.1f s, on these kernels:\n%s",
            time.monotonic() - began,
            kernel_table(self._selector),
        )
        warn_of_shortfalls(self._selector)

        began, costs = time.monotonic(), sizing.Costs.of(loaded.pools)
        sharing_groups = max(meshes.expert.size // meshes.tensor.size, 1)
        floor = Roofline(self._selector, costs.page / loaded.page_size, sharing_groups, bandwidth)
        allocate = partial(ModelRunner, machinery, loaded.pools, floor=floor, load=meshes.load)
        graphs = self._may_capture()
        runner = allocate(self._capacity(loaded, costs, allocate, graphs))
        if self._on_gpu:
            self._warm_up(runner, graphs)
        meshes.load.start()
        self._log("%s.", sizing.describe(runner.capacity, costs))
        if self._on_gpu:
            self._log("Warmed up in %.1f s, with %d graphs.", time.monotonic() - began, len(runner.graphs))
        return runner

    def _load(self, folder: Path, progress: Progress | None) -> LoadedModel:
        settings = self._settings
        return load_model(
            replace(settings.model, model=str(folder)),
            self._selector,
            self._meshes,
            page_size=settings.cache.block_size,
            fp8_cache=settings.cache.kv_cache_dtype != "auto",
            max_drafts=self._max_drafts,
            draft_head=settings.runner.needs_draft_head,
            progress=progress,
        )

    def _may_capture(self) -> bool:
        if not self._on_gpu or self._settings.runner.enforce_eager:
            return False
        (capturable,) = self._meshes.minimum(self._selector.capturable and self._meshes.capturable)
        if not capturable:
            logger.warning(
                "Running without CUDA graphs, since a chosen kernel or transport reads the device."
            )
        return bool(capturable)

    def _capacity(
        self,
        loaded: LoadedModel,
        costs: sizing.Costs,
        allocate: Callable[[Capacity], ModelRunner],
        graphs: bool,
    ) -> Capacity:
        settings, agree = self._settings, self._meshes.minimum
        given = settings.cache.kv_cache_memory_bytes
        budget = given or self._memory.spare()
        slots, tokens = agree(*sizing.step_limits(settings, self._on_gpu, costs, budget))
        limits = Capacity(
            page_size=loaded.page_size,
            num_pages=0,
            num_slots=slots,
            max_model_len=loaded.max_length,
            max_step_tokens=tokens,
            has_slot_state=costs.slot > 0,
            max_drafts=self._max_drafts,
            rows_look_ahead=loaded.draft_head is not None,
        )
        measured = self._on_gpu and not given and not settings.cache.num_gpu_blocks_override
        if measured:
            working = self._working_memory(allocate(limits), graphs)
            budget = self._memory.spare() - working
        pages, snapshots = agree(*sizing.divide(settings, limits, costs, budget, pays_for_tables=measured))
        if not self._on_gpu and pages * costs.page > host_available():
            logger.warning("The cache is larger than the free memory, so a full one may stop the server.")
        capacity = replace(limits, num_pages=pages, num_snapshots=snapshots)
        return sizing.fit_context(settings, capacity, costs, self._on_gpu)

    def _working_memory(self, trial: ModelRunner, graphs: bool) -> int:
        """What the costliest step needs, and the graphs beside it."""

        def peak(plan: StepPlan) -> int:
            return self._memory.peak(partial(warmup.dry_run, trial, plan, fixed_shapes=True))

        capacity = trial.capacity
        decodes, width, _ = decode_sizes(capacity, self._draft_budget)[0]
        eager = max(
            peak(warmup.mixed_step(capacity, capacity.max_step_tokens)),
            peak(warmup.decode_step(decodes, width - 1, warmup.COSTLIEST)),
        )
        if not graphs:
            return eager
        pool = max(
            peak(warmup.decode_step(decodes, width - 1, warmup.PLAIN)),
            eager * MIXED_TOKENS[-1] // max(capacity.max_step_tokens, MIXED_TOKENS[-1]),
        )
        return eager + pool + GRAPH_BYTES * len(self._graph_sizes(capacity))

    def _graph_sizes(self, capacity: Capacity) -> list[GraphKey]:
        """Chunks get graphs only where padding them is harmless, and their tokens stay on this rank."""
        sizes = decode_sizes(capacity, self._draft_budget)
        if capacity.has_slot_state or self._meshes.exchanges_tokens:
            return sizes
        return sizes + mixed_sizes(capacity, self._draft_budget)

    def _warm_up(self, runner: ModelRunner, graphs: bool) -> None:
        """Self-checks have compiled our kernels. Torch's and cuBLAS's are loaded when first used."""
        if graphs:
            runner.capture_graphs(self._graph_sizes(runner.capacity))
        tokens = runner.capacity.max_step_tokens  # the largest comes first, so that the rest reuse its memory
        short = replace(runner.capacity, max_model_len=min(runner.capacity.max_model_len, tokens))
        while tokens:
            warmup.dry_run(runner, warmup.mixed_step(short, tokens))
            tokens //= 4


def _machinery(loaded: LoadedModel, selector: Selector, settings: Settings) -> Machinery:
    batcher = selector.build(BATCHER, BatcherSpec(loaded.page_size))
    sampler = selector.build(SAMPLER, SamplerSpec(loaded.config.vocab_size))
    drafter: Drafter | None = None
    drafts = settings.runner.speculative_config
    if drafts and loaded.draft_head:
        drafter = MtpDrafter(loaded.draft_head, sampler, drafts.num_speculative_tokens)
    elif drafts:
        spec = NgramDraftSpec(*drafts.ngram_sizes, drafts.num_speculative_tokens)
        drafter = NgramDrafter(selector.build(NGRAM_DRAFT, spec))
    return Machinery(loaded.model, batcher, sampler, drafter)
