"""CUDA graphs, for the steps that would otherwise take longer to launch than to run."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from moeserve.engine.runner.batches import ForwardOutput
from moeserve.engine.runner.layout import Layout, Layouts
from moeserve.engine.runner.phases import Phases, Sampled
from moeserve.engine.runner.sizes import GraphKey
from moeserve.scheduler.plan import StepPlan

T = TypeVar("T")


class Graph(Generic[T]):
    """Calling it repeats the work, and returns the same tensors with new contents."""

    def __init__(self, work: Callable[[], T], pool: Any) -> None:
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # NCCL's watchdog thread asks about its events meanwhile, which the default mode forbids.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            with torch.inference_mode():
                self.output = work()
        except BaseException:
            with suppress(RuntimeError):  # an unfinished capture's complaint would hide the cause
                self._graph.capture_end()
            raise
        self._graph.capture_end()

    def __call__(self) -> T:
        self._graph.replay()
        return self.output


@dataclass(frozen=True)
class StepGraphs:
    """They are apart so that masks can be made while the model runs. A phase that has none runs eagerly."""

    compute: Graph[ForwardOutput] | None = None
    choose: Graph[Sampled] | None = None
    draft: Graph[Tensor] | None = None


def capture(
    phases: Phases, layouts: Layouts, sizes: list[GraphKey], drafts: bool
) -> dict[GraphKey, StepGraphs]:
    """No slot may be decoding, so that every row is padding.

    All graphs share one pool. That is safe because a step's graphs run together, and its results are copied
    out before another step's run.
    """
    graphs = {}
    with _capturing() as pool:
        for size in sorted(sizes, key=lambda size: (not size.chunk_tokens, size.tokens), reverse=True):
            layout = layouts.padded(StepPlan(), size, size.width)
            _run_eagerly(phases, layout, drafts)  # loads its kernels, which a capture may not do
            graphs[size] = _capture_step(phases, layout, drafts, pool)
    return graphs


def _capture_step(phases: Phases, layout: Layout, drafts: bool, pool: Any) -> StepGraphs:
    compute = Graph(partial(phases.compute, layout), pool)
    step = StepGraphs(compute)
    if not layout.prefill:  # else the number of sampled rows varies
        choose = Graph(partial(phases.choose, compute.output), pool)
        step = StepGraphs(
            compute, choose, Graph(partial(phases.draft, compute.output), pool) if drafts else None
        )
    for graph in (step.compute, step.choose, step.draft):
        if graph:
            graph()  # the first launch also uploads it
    return step


@torch.inference_mode()
def _run_eagerly(phases: Phases, layout: Layout, drafts: bool) -> None:
    step = phases.compute(layout)
    phases.choose(step)
    if drafts:
        phases.draft(step)


@contextmanager
def _capturing() -> Iterator[Any]:
    """Yields a pool. It stands in for `torch.cuda.graph`, which collects garbage anew for every graph."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph in the middle of a capture would spoil it
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield torch.cuda.graph_pool_handle()
    finally:
        if collecting:
            gc.enable()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
