"""Schedules the prompts of ranks that share experts together.

Every layer waits for the rank with the most tokens, so a long chunk on one rank stalls the replies on all,
and costs almost as much as one on each. So while prompts are frequent, a step takes only as many prompt
tokens from each rank as most ranks have. A long prompt then advances beside those that follow it.
"""

from collections.abc import Sequence
from math import inf

from msgspec import Struct

# Every rank may always run this many, so a short prompt never waits and a long one never stops.
LEAST_PROMPT_BUDGET = 256
# With few replies running, as on a prefill worker, the prompts alone must pay for reading the weights.
LEAST_BUDGET_WITHOUT_REPLIES = 2048


class Backlog(Struct, frozen=True, array_like=True):
    """A rank's prompts, after the step that it offers."""

    tokens: int = 0  # those that only the budget keeps out of that step
    overdue: bool = False  # it has had some for too long
    recent: bool = False  # it ran a prompt lately, so it may well get another soon


class BacklogWatch:
    def __init__(self, max_delay_steps: int) -> None:
        self._max_delay = max_delay_steps
        self._steps_behind = 0
        self._steps_since_prompt = inf

    def after_step(self, has_chunks: bool, tokens: int) -> Backlog:
        self._steps_behind = self._steps_behind + 1 if tokens else 0
        self._steps_since_prompt = 0 if has_chunks else self._steps_since_prompt + 1
        recent = self._steps_since_prompt < 2 * self._max_delay
        return Backlog(tokens, self._steps_behind >= self._max_delay, recent)

    def sleep(self) -> None:
        """Earlier prompts say nothing about the traffic that will wake the ranks."""
        self._steps_behind, self._steps_since_prompt = 0, inf


def prompt_budget(backlogs: Sequence[Backlog], decodes: int) -> int | None:
    """The most prompt tokens that each rank may put in the next step, if there is a limit.

    There is none if most ranks are unlikely to get a prompt in time, so a lone request is never slowed.
    """
    majority = len(backlogs) // 2 + 1
    frequent = len(backlogs) > 1 and sum(backlog.recent for backlog in backlogs) >= majority
    if not frequent or any(backlog.overdue for backlog in backlogs):
        return None
    least = LEAST_PROMPT_BUDGET if decodes >= len(backlogs) else LEAST_BUDGET_WITHOUT_REPLIES
    return max(sorted(backlog.tokens for backlog in backlogs)[-majority], least)
