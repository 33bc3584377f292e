"""Times a runner's decode graphs, for benchmarks."""

import statistics

import torch

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.batch import GraphKey
from moeserve.engine.runner.state import table_pages
from moeserve.scheduler.plan import Admission, PageGrant, StepPlan
from tests.support.runners import greedy, random_prompt

CONTEXT, REPEATS = 1024, 30


def start_decoding(runner, count, drafts=0, sampling=None):
    """Put `count` sequences in the middle of their replies, and return the plan of their next step."""
    slots, pages = (
        list(range(1, count + 1)),
        min(table_pages(runner.capacity), runner.capacity.num_pages // count),
    )
    admissions = [
        Admission(slot, random_prompt(CONTEXT, slot, runner.vocab_size), CONTEXT, 0, sampling or greedy(1))
        for slot in slots
    ]
    grants = [PageGrant(slot, 0, list(range((slot - 1) * pages + 1, slot * pages + 1))) for slot in slots]
    lengths = [CONTEXT + drafts] * count
    take_step(runner, StepPlan(admissions, grants, slots, lengths, drafts)).result()
    return StepPlan([], [], slots, lengths, drafts)


def take_step(runner, plan):
    runner.forward(plan, StepShape(plan.num_tokens, True, plan.num_drafts))
    return runner.sample(None)


def phase_seconds(runner, count, drafts=0):
    """The median time of each of a step's graphs. Tokens and drafts are random, so that routing is too."""
    start_decoding(runner, count, drafts)
    graphs = {
        name: graph
        for name in ("forward", "sample", "draft")
        if (graph := getattr(runner.graphs[GraphKey(count, 1 + drafts)], name))
    }
    marks = {name: [] for name in graphs}
    for _ in range(REPEATS):
        runner.state.tables.history[1 : count + 1].random_(runner.vocab_size)
        for name, graph in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph()
            end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(a.elapsed_time(b) for a, b in pairs) / 1000 for name, pairs in marks.items()
    }
