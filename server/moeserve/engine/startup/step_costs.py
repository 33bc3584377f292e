"""Times decode steps of each size and draft length, from which the loop chooses how many drafts to verify."""

import statistics
import time
from itertools import pairwise

import torch

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup.warmup import PLAIN
from moeserve.scheduler.plan import Admission, PageGrant, StepCost, StepPlan

CONTEXT = {"cuda": 1024, "cpu": 64}
STEPS = 4  # for each size, which gives three intervals


def time_steps(runner: ModelRunner) -> tuple[StepCost, ...]:
    """Every rank must call it, since steps meet in collectives. It overwrites the caches."""
    capacity = runner.capacity
    context = min(CONTEXT[runner.device.type], capacity.max_model_len - STEPS * (1 + capacity.max_drafts))
    if not capacity.max_drafts or context < 1:
        return ()
    timed = {}
    for num_drafts in capacity.draft_lengths:
        most = capacity.most_decodes(max(num_drafts, 1))  # plain steps matter only where drafts are a choice
        for decodes in sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0}):
            timed[num_drafts, decodes] = _seconds(runner, decodes, num_drafts, context)
    # Noise only adds time, so cap each size's cost at that of any larger size.
    return tuple(
        StepCost(
            drafts, decodes, min(t for (n, count), t in timed.items() if n >= drafts and count >= decodes)
        )
        for drafts, decodes in timed
    )


def _seconds(runner: ModelRunner, decodes: int, num_drafts: int, context: int) -> float:
    """Each step is launched behind the last, as in the loop. Tokens are random, so that routing is too."""
    capacity, slots = runner.capacity, list(range(1, decodes + 1))
    length = context + STEPS * (1 + num_drafts)
    pages = -(-(length + capacity.max_drafts) // capacity.page_size)
    admissions = [Admission(slot, [0] * context, context, 0, PLAIN) for slot in slots]
    grants = [
        PageGrant(slot, 0, [1 + (slot * pages + page) % capacity.num_pages for page in range(pages)])
        for slot in slots
    ]
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(runner.vocab_size, (decodes, length - context + 1), generator=generator)
    tokens, finished, pending = tokens.to(runner.device), [], None
    for step in range(STEPS):
        plan = StepPlan(decode_slots=slots, decode_lengths=[length] * decodes, num_drafts=num_drafts)
        if not step:
            plan.admissions, plan.grants = admissions, grants
        runner.state.tables.history[1 : decodes + 1, context - 1 : length] = tokens
        runner.forward(plan, StepShape(plan.num_tokens, True, num_drafts))
        launched = runner.sample(None)
        if pending:
            pending.result()
        finished.append(time.perf_counter())
        pending = launched
    assert pending is not None
    pending.result()
    return statistics.median(later - earlier for earlier, later in pairwise(finished))
