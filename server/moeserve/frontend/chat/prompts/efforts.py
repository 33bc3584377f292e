"""The reasoning efforts that the APIs define. Each model takes only some."""

from collections.abc import Sequence

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(effort: str, taken: Sequence[str]) -> str | None:
    """The higher of two that are as near. Never "none", which would turn thinking off."""
    candidates = [each for each in reversed(EFFORTS[1:]) if each in taken]
    return min(candidates, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)), default=None)
