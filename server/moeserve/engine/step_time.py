"""Estimates how long a step with prompts will take, erring on the short side."""

from collections import defaultdict, deque

REMEMBERED_STEPS = 16


class StepTimeEstimator:
    """It compares only steps within a factor of two in size, since small ones cost more for each token."""

    def __init__(self) -> None:
        self._rates: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=REMEMBERED_STEPS))

    def note(self, tokens: int, seconds: float) -> None:
        self._rates[tokens.bit_length()].append(seconds / tokens)

    def least_seconds(self, tokens: int) -> float:
        """Zero if no such step has run yet."""
        return tokens * min(self._rates[tokens.bit_length()], default=0)

    @property
    def token_seconds(self) -> float | None:
        """The least that a token has cost in any such step, which is about what one more adds."""
        return min((min(rates) for rates in self._rates.values() if rates), default=None)
