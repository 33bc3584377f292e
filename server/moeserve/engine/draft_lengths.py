"""Chooses how many drafts a step verifies: the number that yields the most tokens a second."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from moeserve.scheduler.plan import Capacity

# What is kept of a position's counts in a step that tries it, and in one that does not.
DECAY, IDLE_DECAY = 0.95, 0.99
# An optimistic prior, worth this many drafts. As counts fade it takes over, and the position is tried again.
PRIOR_WEIGHT = 0.5
# A longer draft must promise this much more, since costs are only estimates.
MARGIN = 1.03


class DraftLengths:
    """Without the capacity's `step_costs`, it takes the longest draft that the budget allows."""

    def __init__(self, capacity: Capacity, token_budget: int) -> None:
        self._budget = min(token_budget, capacity.max_step_tokens)
        self._lengths = capacity.draft_lengths
        self._seconds: dict[int, list[float]] = {}  # by draft length, then by running sequences
        for length in {cost.num_drafts for cost in capacity.step_costs}:
            timed = sorted((c.decodes, c.seconds) for c in capacity.step_costs if c.num_drafts == length)
            self._seconds[length] = np.interp(range(capacity.num_slots + 1), *np.array(timed).T).tolist()
        # By position: drafts whose predecessors were all accepted, and those that were accepted too.
        self._tried = [0.0] * capacity.max_drafts
        self._accepted = [0.0] * capacity.max_drafts
        self._drafted = 0

    def longest(self, running: int) -> int:
        return max(n for n in self._lengths if not n or max(running, 1) * (1 + n) <= self._budget)

    def choose(self, running: int) -> int:
        longest = self.longest(running)
        if not (longest and self._seconds):
            return longest
        tokens = list(accumulate(accumulate(self._chances(), mul), initial=1.0))
        best, best_rate = 0, 0.0
        for length in self._lengths:
            if length <= longest and length in self._seconds:
                rate = tokens[length] / self._seconds[length][running]
                if rate > best_rate * MARGIN:
                    best, best_rate = length, rate
        return best

    def note(self, num_drafts: int, sequences: int, accepted_by_position: Sequence[int]) -> None:
        """Take in each step's result, in order. Drafts that the step before did not make say nothing."""
        made, self._drafted = min(num_drafts, self._drafted), num_drafts
        reached = [sequences, *accepted_by_position]
        for position in range(len(self._tried)):
            tried, accepted = reached[position : position + 2] if sequences and position < made else (0, 0)
            decay = DECAY if tried else IDLE_DECAY
            self._tried[position] = decay * self._tried[position] + tried
            self._accepted[position] = decay * self._accepted[position] + accepted

    def _chances(self) -> list[float]:
        """That each position is accepted, given that all before it were."""
        chances = [1.0]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            prior = (1 + chances[-1]) / 2
            chances.append((accepted + PRIOR_WEIGHT * prior) / (tried + PRIOR_WEIGHT))
        return chances[1:]
