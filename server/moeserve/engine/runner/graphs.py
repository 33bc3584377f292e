"""CUDA graphs for steps that only decode."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moeserve.engine.runner.batches import Computed
from moeserve.engine.runner.layout import Layout
from moeserve.engine.runner.phases import Chosen, Phases
from moeserve.scheduler.plan import Capacity

T = TypeVar("T")

# Padding reaches no expert and reads no cache, so sizes may lie far apart. Past these they go up by 128.
SMALL_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320)


class Graph(Generic[T]):
    """Calling it repeats the work, and returns the same tensors with new contents."""

    def __init__(self, work: Callable[[], T], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread asks about its events meanwhile, which the default mode forbids.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            with torch.inference_mode():
                self.output = work()
        finally:
            self._graph.capture_end()

    def __call__(self) -> T:
        self._graph.replay()
        return self.output


@dataclass(frozen=True)
class StepGraphs:
    """They are apart so that masks can be made while the model runs, and extras can replace `choose`."""

    compute: Graph[Computed]
    choose: Graph[Chosen]
    draft: Graph[Tensor] | None


def graph_layouts(capacity: Capacity, draft_budget: int) -> list[Layout]:
    """Every layout that is worth a graph, largest first."""
    layouts = []
    for width in range(1, capacity.max_drafts + 2):
        tokens = capacity.max_step_tokens if width == 1 else min(capacity.max_step_tokens, draft_budget)
        most = min(capacity.num_slots, tokens // width)
        # The scheduler verifies a longer draft whenever it can afford to, so smaller batches are rare.
        fewest = 0 if width > capacity.max_drafts else min(most, draft_budget // (width + 1)) // 2
        sizes = {size for size in (*SMALL_SIZES, *range(384, most, 128), most) if fewest < size <= most}
        layouts += [Layout.of_decodes(size, width) for size in sizes]
    return sorted(layouts, key=lambda layout: (layout.max_rank_tokens, layout.width), reverse=True)


def capture(phases: Phases, layouts: list[Layout], drafts: bool) -> dict[tuple[int, int], StepGraphs]:
    """Graphs by decodes and width. No slot may be decoding, so that every row is padding.

    All share one pool. That is safe because a step's graphs run together, and its results are copied out
    before another step's run.
    """
    pool, graphs = torch.cuda.graph_pool_handle(), {}
    with _capture_stream():
        for layout in layouts:
            _run_eagerly(phases, layout, drafts)  # loads its kernels, which a capture may not do
            torch.cuda.synchronize()
            compute = Graph(partial(phases.compute, layout), pool)
            choose = Graph(partial(phases.choose, compute.output), pool)
            draft = Graph(partial(phases.draft, compute.output), pool) if drafts else None
            graphs[layout.decodes, layout.width] = StepGraphs(compute, choose, draft)
    for step in graphs.values():  # a graph's first launch also uploads it
        step.compute()
        step.choose()
        if step.draft:
            step.draft()
    return graphs


@torch.inference_mode()
def _run_eagerly(phases: Phases, layout: Layout, drafts: bool) -> None:
    step = phases.compute(layout)
    phases.choose(step)
    if drafts:
        phases.draft(step)


@contextmanager
def _capture_stream() -> Iterator[None]:
    """Stands in for `torch.cuda.graph`, which collects garbage and empties the cache for every graph."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph in the middle of a capture would spoil it
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
    finally:
        if collecting:
            gc.enable()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
