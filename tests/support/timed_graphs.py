"""Decode steps with no scheduler, for benchmarks."""

from moeserve.engine.interface import StepShape
from moeserve.engine.runner.state import table_pages
from moeserve.scheduler.plan import Admission, PageGrant, StepPlan
from tests.support.runners import greedy, random_prompt

CONTEXT = 1024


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
