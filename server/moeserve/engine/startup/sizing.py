"""Divides one budget of bytes among slots, snapshots and pages."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from moeserve.config import Settings
from moeserve.engine.runner.state import table_pages
from moeserve.engine.startup.memory import GIB
from moeserve.errors import StartupError
from moeserve.layers.caches import PagedPool, Pool, SlotPool, entry_bytes
from moeserve.scheduler.plan import Capacity

logger = logging.getLogger(__name__)

# Defaults for running sequences, and for tokens in a step.
GPU_LIMITS = 1024, 8192
CPU_LIMITS = 64, 2048
# The most of the budget that per-sequence state, and snapshots of it, may take.
SLOT_SHARE = 0.4
SNAPSHOT_SHARE = 0.15
HOST_SNAPSHOT_SHARE = 0.5


@dataclass(frozen=True)
class Costs:
    """The bytes that one page and one slot take."""

    page: int
    slot: int

    @classmethod
    def of(cls, pools: Sequence[Pool]) -> "Costs":
        def total(kind: type[Pool]) -> int:
            return sum(entry_bytes(pool) for pool in pools if isinstance(pool, kind))

        return cls(total(PagedPool), total(SlotPool))


def step_limits(settings: Settings, on_gpu: bool, costs: Costs, budget: int) -> tuple[int, int]:
    """Running sequences and tokens in a step."""
    default_slots, default_tokens = GPU_LIMITS if on_gpu else CPU_LIMITS
    wanted = settings.scheduler.max_num_seqs
    tokens = settings.scheduler.max_num_batched_tokens or max(default_tokens, wanted or 0)
    slots = min(wanted or default_slots, tokens)
    if costs.slot and slots > (affordable := max(int(budget * SLOT_SHARE) // costs.slot, 1)):
        logger.log(logging.WARNING if wanted else logging.INFO, "The state of %d sequences fits.", affordable)
        slots = affordable
    return slots, tokens


def divide(
    settings: Settings, limits: Capacity, costs: Costs, budget: int, pays_for_tables: bool
) -> tuple[int, int]:
    """The numbers of pages and snapshots that `budget` buys, after the slots in `limits`."""
    snapshots = 0
    if costs.slot and (settings.scheduler.enable_prefix_caching or settings.kv.nixl):
        snapshots = min(int(budget * SNAPSHOT_SHARE) // costs.slot, 8 * limits.num_slots)
    if override := settings.cache.num_gpu_blocks_override:
        return override, max(snapshots, 0)
    left = budget - costs.slot * (limits.num_slots + 1 + snapshots) - costs.page
    # The history and the page table grow with the context, which shrinks to the pool if that is smaller.
    column = 4 * (limits.page_size + 1) * (limits.num_slots + 1) * pays_for_tables
    left -= 2 * column  # for the drafts past its end, and the narrow tables
    pages = max(
        (left - column * table_pages(limits)) // max(costs.page, 1), left // max(costs.page + column, 1)
    )
    return min(pages, 2**31 // limits.page_size - 2), max(snapshots, 0)  # cache rows are int32


def divide_host(costs: Costs, budget: int) -> tuple[int, int]:
    """The numbers of pages and snapshots that `budget` buys in host memory."""
    snapshots = max(int(budget * HOST_SNAPSHOT_SHARE) // costs.slot, 1) if costs.slot else 0
    # A model with no paged pool still has page numbers, which cost only their keys.
    pages = (budget - snapshots * costs.slot) // max(costs.page, 256)
    if pages < 1:
        least = (costs.page + costs.slot) / 2**20
        raise StartupError(f"--kv-offloading-size is too small: one page needs {least:.3g} MiB on each rank.")
    return pages, snapshots


def fit_context(settings: Settings, capacity: Capacity, costs: Costs, on_gpu: bool) -> Capacity:
    """One sequence must fit the pool alone. A context that the user did not choose shrinks until it does."""
    fits = capacity.num_pages * capacity.page_size - 2 * capacity.max_drafts
    more = "--gpu-memory-utilization" if on_gpu else "--kv-cache-memory-bytes"
    if settings.cache.num_gpu_blocks_override:
        more = "--num-gpu-blocks-override"
    elif settings.cache.kv_cache_memory_bytes:
        more = "--kv-cache-memory-bytes"
    if fits < 2:
        raise StartupError(f"No memory is left for the cache: raise {more}, or lower --max-num-seqs.")
    if fits >= capacity.max_model_len:
        return capacity
    wanted = settings.model.max_model_len
    if wanted not in (None, -1):
        needed = wanted / capacity.page_size * costs.page / GIB
        raise StartupError(
            f"A context of {wanted:,} tokens needs a cache of {needed:.2f} GiB, but the cache holds {fits:,} "
            f"tokens: raise {more}, or lower --max-model-len."
        )
    logger.info(
        "The context is cut from %d tokens to the %d that fit: raise %s for more.",
        capacity.max_model_len,
        fits,
        more,
    )
    return replace(capacity, max_model_len=fits)


def describe(capacity: Capacity, costs: Costs) -> str:
    tokens, size = capacity.num_pages * capacity.page_size, capacity.num_pages * costs.page / GIB
    return (
        f"The cache holds {tokens:,} tokens ({size:.1f} GiB), for up to {capacity.num_slots:,} sequences "
        f"of up to {capacity.max_model_len:,} tokens"
    )
