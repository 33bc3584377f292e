"""Chooses how many drafts a step verifies: the number that yields the most tokens a second."""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, islice
from operator import mul
from statistics import median_low
from typing import NamedTuple, Self

import numpy as np

from moeserve.engine.interface import StepShape
from moeserve.scheduler.plan import Capacity, StepPlan, StepResult

# Another length must promise this much more, since all are only estimates and changing wastes a step.
MARGIN = 1.03
# A length that seems worse is tried for a few steps now and then, at the cost of this share of the time.
TRIAL_STEPS = 4
TRIAL_SHARE = 0.004


class Kind(NamedTuple):
    """Steps that are compared: those of one draft length, within a factor of two in their decodes."""

    length: int
    size: int

    @classmethod
    def of(cls, length: int, decodes: int) -> Self:
        return cls(length, (decodes - 1).bit_length())


class Acceptance:
    """How often each position's draft was lately right, given that all before it were."""

    decay = 0.95  # what is kept of a position's counts in a step that tries it
    idle_decay = 0.99  # and in one that does not
    # What a prior is worth in drafts. As counts fade it takes over, and an abandoned position is tried again.
    # Later positions are seldom reached, so without more weight a few misses would abandon them.
    first_weight, later_weight = 0.5, 2.0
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
        chances, prior, weight = [], self.first_prior, self.first_weight
        for tried, right in zip(self._tried, self._right, strict=True):
            chances.append((right + weight * prior) / (tried + weight))
            prior, weight = (1 + chances[-1]) / 2, self.later_weight
        return chances

    def _add(self, tried: Sequence[int], right: Sequence[int]) -> None:
        for position, count in enumerate(tried):
            decay = self.decay if count else self.idle_decay
            self._tried[position] = decay * self._tried[position] + count
            self._right[position] = decay * self._right[position] + right[position]


class HindsightAcceptance(Acceptance):
    """For n-gram lookup, which drafts in every step: drafts count even if no step verified them."""

    decay = 0.9  # copying starts and stops within a reply
    first_prior, later_weight = 0.0, 0.5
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


class StepCosts:
    """Start-up's timings, each scaled by how the latest steps of that size and draft length compared with it.

    That follows long contexts, pruned drafts and a slow host, and mends a timing taken on a busy GPU.
    """

    remembered = 5  # steps, so that the three that a trial times are a majority

    def __init__(self, capacity: Capacity) -> None:
        self._timed: dict[int, list[float]] = {}  # by draft length, then by decodes
        for length in sorted({cost.num_drafts for cost in capacity.step_costs}):
            timed = sorted((c.decodes, c.seconds) for c in capacity.step_costs if c.num_drafts == length)
            self._timed[length] = np.interp(range(capacity.num_slots + 1), *np.array(timed).T).tolist()
        self.lengths = list(self._timed)
        self._ratios: defaultdict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=self.remembered))
        self._scales: dict[Kind, float] = {}

    def note(self, length: int, decodes: int, seconds: float) -> None:
        kind = Kind.of(length, decodes)
        self._ratios[kind].append(seconds / self._timed[length][decodes])
        self._scales[kind] = median_low(self._ratios[kind])

    def seconds(self, length: int, decodes: int) -> float:
        return self._timed[length][decodes] * self._scales.get(Kind.of(length, decodes), 1.0)


class DraftLengths:
    """Without the capacity's `step_costs`, it takes the longest draft that the budget allows."""

    def __init__(self, capacity: Capacity, token_budget: int) -> None:
        self._acceptance = (HindsightAcceptance if capacity.always_drafts else Acceptance)(
            capacity.max_drafts
        )
        self._costs = StepCosts(capacity)
        self._budget = min(token_budget, capacity.max_step_tokens)
        self._lengths = capacity.draft_lengths
        self._waited: defaultdict[Kind, float] = defaultdict(float)  # seconds of other lengths since it ran
        self._best = self._last_length = self._trial_length = self._trial_steps = 0

    def longest(self, running: int) -> int:
        return max(n for n in self._lengths if not n or max(running, 1) * (1 + n) <= self._budget)

    def note(self, plan: StepPlan, shape: StepShape, result: StepResult, seconds: float) -> None:
        if not self._costs.lengths:
            return
        length, earlier, self._last_length = plan.num_drafts, self._last_length, plan.num_drafts
        self._acceptance.note(length, plan.decode_slots, result)
        self._trial_steps = max(self._trial_steps - 1, 0)
        # Only a step that is as long as its own decodes make it, with every draft made, shows their cost.
        alone = shape.decode_only and not plan.encodes and plan.num_tokens == shape.max_tokens
        if alone and length == earlier and length in self._costs.lengths and seconds > 0:
            decodes = len(plan.decode_slots)
            self._costs.note(length, decodes, seconds)
            for other in self._costs.lengths:
                self._waited[Kind.of(other, decodes)] += seconds
            self._waited[Kind.of(length, decodes)] = 0

    def choose(self, running: int) -> int:
        longest = self.longest(running)
        if not (longest and self._costs.lengths):
            return longest
        if self._trial_steps and self._trial_length <= longest:
            return self._trial_length
        tokens = list(accumulate(accumulate(self._acceptance.chances(), mul), initial=1.0))
        seconds = {n: self._costs.seconds(n, running) for n in self._costs.lengths if n <= longest}
        rates = {length: tokens[length] / cost for length, cost in seconds.items()}
        best = self._best = max(rates, key=lambda n: rates[n] * (MARGIN if n == self._best else 1))
        for length, estimate in seconds.items():
            cost = min(estimate, seconds[best] * max((1 + length) / (1 + best), 1))  # it may be out of date
            # Changing lengths wastes about one more step, whose drafts were not made or not verified.
            loss = TRIAL_STEPS * max(cost - tokens[length] / rates[best], 0) + seconds[best]
            if length != best and TRIAL_SHARE * self._waited[kind := Kind.of(length, running)] >= loss:
                self._waited[kind], self._trial_length, self._trial_steps = 0, length, TRIAL_STEPS
                return length
        return best
