"""Padding and replay. Without a GPU, a pretend graph repeats its work on the layout it was captured with."""

import dataclasses
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch

from moeserve.engine.runner import graphs
from moeserve_kernels.formats.paging import PagedBatch


def overwrite(old, new):
    if isinstance(old, torch.Tensor):
        old.copy_(new)
    elif dataclasses.is_dataclass(old):
        overwrite(tuple(vars(old).values()), tuple(vars(new).values()))
        if isinstance(old, PagedBatch):
            old._plans.clear()  # a real graph makes them again
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            overwrite(*pair)


class PretendGraph:
    def __init__(self, work, pool):
        self.work, self.output = work, work()

    def __call__(self):
        overwrite(self.output, self.work())
        return self.output


@contextmanager
def pretend_graphs(runner, keys):
    with patch.object(graphs, "Graph", PretendGraph), patch.object(graphs, "capturing", nullcontext):
        runner.capture_graphs(keys)
    try:
        yield
    finally:
        runner.graphs.clear()
        runner.image_graphs.clear()
        runner._batches.pad_to([])


@contextmanager
def counting_replays(runner):
    """Yields a count for each graph's key and phase."""
    counts = Counter()

    def counted(key, phase, graph):
        def replay():
            counts[key, phase] += 1
            return graph()

        return graph and replay

    def wrapped(steps):
        return {
            key: graphs.StepGraphs(*(counted(key, *named) for named in vars(step).items()))
            for key, step in steps.items()
        }

    with patch.multiple(runner, graphs=wrapped(runner.graphs), image_graphs=wrapped(runner.image_graphs)):
        yield counts
