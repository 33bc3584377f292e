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
from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.runner.drafts import BlockDrafter, Drafter, MtpDrafter, NgramDrafter
from moeserve.engine.runner.encoder import ImageEncoder
from moeserve.engine.runner.graphs import decode_keys, mixed_keys
from moeserve.engine.runner.images import needs_own_graph
from moeserve.engine.runner.roofline import Roofline, measure_bandwidth
from moeserve.engine.runner.runner import ModelRunner, RunnerParts
from moeserve.engine.runner.state import GRAPH_CHUNKS
from moeserve.engine.runner.synthetic_acceptance import SyntheticAcceptance
from moeserve.engine.startup import encoder, sizing, step_costs, warmup
from moeserve.engine.startup.hardware import (
    check_rows_agree,
    choose_target,
    forced_kernels,
    kernel_table,
    warn_of_shortfalls,
)
from moeserve.engine.startup.memory import GIB, Memory, host_available
from moeserve.engine.startup.packing import PackingSelector
from moeserve.errors import StartupError
from moeserve.loader.model_loader import LoadedModel, load_model
from moeserve.models.base import BlockDraftHead, DraftHead
from moeserve.models.vision.tower import Tower
from moeserve.parallel.mesh import Meshes
from moeserve.scheduler.plan import Capacity, StepPlan
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.step.batching import BATCHER, BatcherSpec
from moeserve_kernels.ops.step.draft_pruning import PRUNER, PrunerSpec
from moeserve_kernels.ops.step.ngram_draft import NGRAM_DRAFT, NgramDraftSpec
from moeserve_kernels.ops.step.sampling import SAMPLER, SamplerSpec

logger = logging.getLogger(__name__)

# An allowance for the launches that each captured step keeps.
GRAPH_BYTES = 4 * 2**20
# The most decode tokens in a step that verifies drafts. More would seldom pay, and their logits take memory.
GPU_DRAFT_BUDGET = 1024
CPU_DRAFT_BUDGET = 16
# A draft that is less likely to be accepted is not worth its experts.
LEAST_DRAFT_CHANCE = 0.1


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
        held = meshes.links.held_bytes if meshes.links else 0
        self._memory = Memory(
            target.device, settings.cache.gpu_memory_utilization, meshes.ranks_on_device, held
        )
        self._selector = PackingSelector(target, forced_kernels(settings))
        self._drafts = settings.runner.speculative_config
        self._max_drafts = self._drafts.num_speculative_tokens if self._drafts else 0
        self._log = logger.info if meshes.host.rank == 0 else logger.debug

    def run(self, folder: Path, progress: Progress | None) -> ModelRunner:
        began, meshes = time.monotonic(), self._meshes
        bandwidth = measure_bandwidth(self._device)
        self._log("Building the layers, and self-checking their kernels.")
        loaded = self._load(folder, progress)
        parts = self._parts(loaded, bandwidth)
        self._log(
            "Loaded and self-checked in %.1f s, on these kernels:\n%s",
            time.monotonic() - began,
            kernel_table(self._selector),
        )
        warn_of_shortfalls(self._selector)
        check_rows_agree(self._selector, meshes.host)

        began, costs = time.monotonic(), sizing.Costs.of(loaded.pools)
        self._pack_weights(loaded, costs)
        limits = self._limits(loaded, costs)
        keys_of = self._graph_keys(parts, limits)
        runner = ModelRunner(parts, self._capacity(loaded, parts, limits, costs, keys_of(limits)))
        if self._on_gpu:
            self._warm_up(runner, keys_of(runner.capacity))
            if parts.encoder:
                encoder.warm_up(parts.encoder, runner.capacity)
        if self._drafts:
            self._log("Timing steps of each draft length.")
        runner.capacity = replace(runner.capacity, step_costs=step_costs.time_steps(runner))
        meshes.load.start()
        if meshes.links:
            meshes.links.start()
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

    def _parts(self, loaded: LoadedModel, bandwidth: float) -> RunnerParts:
        selector, meshes, drafts = self._selector, self._meshes, self._drafts
        batcher = selector.build(BATCHER, BatcherSpec(loaded.page_size))
        sampler = selector.build(SAMPLER, SamplerSpec(loaded.config.vocab_size))
        drafter: Drafter | None = None
        if isinstance(loaded.draft_head, BlockDraftHead):
            drafter = BlockDrafter(loaded.draft_head, sampler, self._max_drafts)
        elif loaded.draft_head:
            drafter = MtpDrafter(loaded.model, loaded.draft_head, sampler, self._max_drafts)
        elif drafts:
            drafter = NgramDrafter(
                selector.build(NGRAM_DRAFT, NgramDraftSpec(*drafts.ngram_sizes, self._max_drafts))
            )
        pruner = selector.build(PRUNER, PrunerSpec(self._max_drafts, LEAST_DRAFT_CHANCE)) if drafts else None
        synthetic = None
        if drafts and (rates := drafts.forced_rates):
            logger.warning("REPLIES ARE MEANINGLESS: drafts are accepted at synthetic rates, for benchmarks.")
            synthetic = SyntheticAcceptance(rates, loaded.config.vocab_size, self._device)
        limits = [choice.graph_limit for choice in selector.choices.values() if choice.graph_limit]
        sliding = loaded.model.decoder.sliding
        # An MTP head reads every token, and DSpark only the last window.
        reach = sliding.reach if sliding and not isinstance(loaded.draft_head, DraftHead) else None
        processed = self._settings.runner.logprobs_mode == "processed_logprobs"
        sharing_groups = max(meshes.expert.size // meshes.tensor.size, 1)
        roofline = Roofline(selector, loaded.pools, loaded.page_size, sharing_groups, bandwidth)
        return RunnerParts(
            loaded.model,
            loaded.pools,
            batcher,
            sampler,
            drafter,
            pruner,
            limits,
            reach,
            processed,
            roofline,
            meshes.load,
            self._encoder(loaded.tower) if loaded.tower else None,
            synthetic,
            meshes.links,
        )

    def _encoder(self, tower: Tower) -> ImageEncoder:
        made = ImageEncoder(tower, self._device)
        if self._on_gpu and not self._settings.runner.enforce_eager:
            made.capture_graphs()
        return made

    def _pack_weights(self, loaded: LoadedModel, costs: sizing.Costs) -> None:
        longest = loaded.max_length * costs.page // loaded.page_size + costs.slot
        needed = self._settings.cache.kv_cache_memory_bytes or longest
        (spare,) = self._meshes.minimum(self._memory.spare() - needed)
        if spent := self._selector.pack(spare, self._meshes.host):
            self._log("Packed copies of BF16 weights take %.1f GiB, for faster decodes.", spent / GIB)

    def _graph_keys(self, parts: RunnerParts, limits: Capacity) -> Callable[[Capacity], list[GraphKey]]:
        """Settles which kinds of step get graphs, and logs those that get none."""
        meshes, choices = self._meshes, self._selector.choices.values()
        if not self._on_gpu or self._settings.runner.enforce_eager:
            return lambda _: []
        if not meshes.minimum(self._selector.capturable and meshes.capturable)[0]:
            readers = sorted({choice.operation for choice in choices if not choice.kernel.capturable})
            cause = f"the kernel for {' and '.join(readers)}" if readers else "a transport or another rank"
            logger.warning("No step has a CUDA graph, since %s reads the device on the host.", cause)
            return lambda _: []
        if meshes.dispatches_by_collectives:
            self._log("Steps with prompts have no CUDA graph, since all-to-all reads counts on the host.")
            return decode_keys
        (bound,) = meshes.minimum(warmup.launch_bound_tokens(ModelRunner(parts, limits)))
        largest = max((key.tokens for key in mixed_keys(limits, bound)), default=0)
        gaps = [f"more than {largest:,} tokens", f"{GRAPH_CHUNKS} or more prompts"]
        gaps += [
            f"over {limit.chunk_tokens} prompt tokens that follow about {limit.cached_tokens} or more "
            f"({choice.operation})"
            for choice in choices
            if (limit := choice.graph_limit)
        ]
        self._log("Steps with prompts have no CUDA graph if they hold %s.", ", or ".join(gaps))
        return lambda capacity: decode_keys(capacity) + mixed_keys(capacity, bound)

    def _limits(self, loaded: LoadedModel, costs: sizing.Costs) -> Capacity:
        """All of the capacity but its pages and snapshots."""
        settings = self._settings
        budget = settings.cache.kv_cache_memory_bytes or self._memory.spare()
        slots, tokens = self._meshes.minimum(*sizing.step_limits(settings, self._on_gpu, costs, budget))
        draft_budget = GPU_DRAFT_BUDGET if self._on_gpu else CPU_DRAFT_BUDGET
        return Capacity(
            page_size=loaded.page_size,
            num_pages=0,
            num_slots=slots,
            max_model_len=loaded.max_length,
            max_step_tokens=tokens,
            has_slot_state=costs.slot > 0,
            max_drafts=self._max_drafts,
            draft_token_budget=settings.scheduler.draft_token_budget or draft_budget,
            encoder=encoder.capacity(loaded.tower, self._selector, self._meshes) if loaded.tower else None,
            overlap_tokens=self._overlap_tokens(),
            always_drafts=bool(self._drafts and not (loaded.draft_head or self._drafts.forced_rates)),
            rows_look_ahead=isinstance(loaded.draft_head, DraftHead),
        )

    def _overlap_tokens(self) -> int | None:
        parallel = self._settings.parallel
        wanted = parallel.nnodes > 1 if parallel.enable_dbo is None else parallel.enable_dbo
        if not (wanted and self._meshes.dispatches_by_collectives):
            if parallel.enable_dbo:
                travel = self._meshes.exchanges_tokens
                why = "tokens go through peer memory" if travel else "no tokens travel between ranks"
                self._log("--enable-dbo changes nothing, since %s.", why)
            return None
        tokens = parallel.dbo_prefill_token_threshold
        self._log("A step runs as two overlapping halves if a rank has %d prompt tokens or more.", tokens)
        return tokens

    def _capacity(
        self,
        loaded: LoadedModel,
        parts: RunnerParts,
        limits: Capacity,
        costs: sizing.Costs,
        keys: list[GraphKey],
    ) -> Capacity:
        settings, agree = self._settings, self._meshes.minimum
        given = settings.cache.kv_cache_memory_bytes
        budget = given or self._memory.spare()
        measured = self._on_gpu and not given and not settings.cache.num_gpu_blocks_override
        if measured:
            working = self._working_memory(ModelRunner(parts, limits), keys)
            captured = keys + [key for key in keys if loaded.tower and needs_own_graph(loaded.tower, key)]
            working += sum(GRAPH_BYTES + 2 * key.tokens * loaded.config.hidden_size for key in captured)
            if parts.encoder:
                working += encoder.memory(parts.encoder, limits, self._memory, loaded.model.embed.table)
            budget = self._memory.spare() - working
        pages, snapshots = agree(*sizing.divide(settings, limits, costs, budget, pays_for_tables=measured))
        if not self._on_gpu and pages * costs.page > host_available():
            logger.warning("The cache is larger than the free memory, so a full one may stop the server.")
        capacity = replace(limits, num_pages=pages, num_snapshots=snapshots)
        return sizing.fit_context(settings, capacity, costs, self._on_gpu)

    def _working_memory(self, trial: ModelRunner, keys: list[GraphKey]) -> int:
        """What the costliest step needs, and the graphs' pool beside it."""

        def peak(plan: StepPlan) -> int:
            return self._memory.peak(partial(warmup.dry_run, trial, plan, fixed_shapes=True))

        capacity = trial.capacity
        decodes, query_len, _ = decode_keys(capacity)[0]
        eager = max(
            peak(warmup.mixed_step(capacity, capacity.max_step_tokens)),
            peak(warmup.decode_step(decodes, query_len - 1, warmup.COSTLIEST)),
        )
        if not keys:
            return eager
        largest = max(key.tokens for key in keys)
        pool = max(
            peak(warmup.decode_step(decodes, query_len - 1, warmup.PLAIN)),
            eager * largest // capacity.max_step_tokens,
        )
        if self._meshes.exchanges_tokens and any(key.chunk_tokens for key in keys):
            # A long step goes in rounds, so a shorter one needs more than its share.
            pool = max(pool, peak(warmup.mixed_step(capacity, min(largest, capacity.max_step_tokens))))
        return eager + pool

    def _warm_up(self, runner: ModelRunner, keys: list[GraphKey]) -> None:
        """Self-checks have compiled our kernels. Torch's and cuBLAS's are loaded when first used."""
        if keys:
            runner.capture_graphs(keys)
        tokens = runner.capacity.max_step_tokens  # the largest comes first, so that the rest reuse its memory
        short = replace(runner.capacity, max_model_len=min(runner.capacity.max_model_len, tokens))
        between = [tokens * eighths // 8 for eighths in (6, 5, 4, 3)]  # these seldom have graphs
        for size in filter(None, (tokens, *between, *(tokens >> bits for bits in range(2, 32, 2)))):
            warmup.dry_run(runner, warmup.mixed_step(short, size))
