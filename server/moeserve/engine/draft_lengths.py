"""Chooses how many drafts a step verifies: the number that yields the most tokens a second."""

from collections.abc import Sequence
from itertools import accumulate, islice
from operator import mul

import numpy as np

from moeserve.scheduler.plan import Capacity, StepResult

# A longer draft must promise this much more, since costs are only estimates.
MARGIN = 1.03


class Acceptance:
    """How often each position's draft was lately right, given that all before it were."""

    decay = 0.95  # what is kept of a position's counts in a step that tries it
    idle_decay = 0.99  # and in one that does not
    # A prior is worth half a draft. As counts fade it takes over, and an abandoned position is tried again.
    prior_weight = 0.5
    first_prior = 1.0

    def __init__(self, max_drafts: int) -> None:
        self._tried, self._right = [0.0] * max_drafts, [0.0] * max_drafts
        self._drafted = 0

    def note(self, num_drafts: int, decoding: Sequence[int], result: StepResult) -> None:
        """Count one step's results, but only at the positions that the step before it drafted."""
        made, self._drafted = min(num_drafts, self._drafted), num_drafts
        yields = [len(tokens) for tokens in result.token_ids[: len(decoding)]] if made else []
        reached = [sum(count > position for count in yields) for position in range(made + 1)]
        unknown = [0] * (len(self._tried) - made)
        self._add(reached[:-1] + unknown, reached[1:] + unknown)

    def chances(self) -> list[float]:
        chances, prior = [], self.first_prior
        for tried, right in zip(self._tried, self._right, strict=True):
            chances.append((right + self.prior_weight * prior) / (tried + self.prior_weight))
            prior = (1 + chances[-1]) / 2
        return chances

    def _add(self, tried: Sequence[int], right: Sequence[int]) -> None:
        for position, count in enumerate(tried):
            decay = self.decay if count else self.idle_decay
            self._tried[position] = decay * self._tried[position] + count
            self._right[position] = decay * self._right[position] + right[position]


class HindsightAcceptance(Acceptance):
    """For n-gram lookup, which drafts in every step: drafts count even if no step verified them."""

    decay = 0.9  # copying starts and stops within a reply
    first_prior = 0.0
    watched = 16  # sequences

    def __init__(self, max_drafts: int) -> None:
        super().__init__(max_drafts)
        self._open: dict[int, list[tuple[int, list[int]]]] = {}  # by slot: how far drafts are right so far

    def note(self, num_drafts: int, decoding: Sequence[int], result: StepResult) -> None:
        most, earlier, self._open = len(self._tried), self._open, {}
        tried, right = [0] * most, [0] * most
        sequences = zip(decoding, result.token_ids, result.next_drafts, strict=False)
        for slot, tokens, next_drafts in islice(sequences, self.watched):
            guesses = earlier.get(slot, [])
            for token in tokens:
                for position, drafts in guesses:
                    tried[position] += 1
                    right[position] += drafts[position] == token
                guesses = [(n + 1, drafts) for n, drafts in guesses if drafts[n] == token and n + 1 < most]
            self._open[slot] = [*guesses, (0, next_drafts)]
        self._add(tried, right)


class DraftLengths:
    """Without the capacity's `step_costs`, it takes the longest draft that the budget allows."""

    def __init__(self, capacity: Capacity, token_budget: int) -> None:
        self.acceptance = (HindsightAcceptance if capacity.always_drafts else Acceptance)(capacity.max_drafts)
        self._budget = min(token_budget, capacity.max_step_tokens)
        self._lengths = capacity.draft_lengths
        self._seconds: dict[int, list[float]] = {}  # by draft length, then by running sequences
        for length in {cost.num_drafts for cost in capacity.step_costs}:
            timed = sorted((c.decodes, c.seconds) for c in capacity.step_costs if c.num_drafts == length)
            self._seconds[length] = np.interp(range(capacity.num_slots + 1), *np.array(timed).T).tolist()

    def longest(self, running: int) -> int:
        return max(n for n in self._lengths if not n or max(running, 1) * (1 + n) <= self._budget)

    def choose(self, running: int) -> int:
        longest = self.longest(running)
        if not (longest and self._seconds):
            return longest
        tokens = list(accumulate(accumulate(self.acceptance.chances(), mul), initial=1.0))
        best, best_rate = 0, 0.0
        for length in self._lengths:
            if length <= longest and length in self._seconds:
                rate = tokens[length] / self._seconds[length][running]
                if rate > best_rate * MARGIN:
                    best, best_rate = length, rate
        return best
