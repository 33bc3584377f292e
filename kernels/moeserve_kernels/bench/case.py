"""One line of the benchmark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

# Calls rotate over at least this many bytes, several times any card's L2 cache.
PAST_L2 = 2**28
MOST_CALLS = 32


@dataclass(frozen=True)
class Case:
    name: str
    kernel: str
    calls: Sequence[Callable[[], object]]  # alike, but on different weights or cache
    bytes: float  # that one call cannot avoid reading
    flops: float
    fp8: bool = False  # it multiplies on the FP8 tensor cores


def rotations(nbytes: float) -> int:
    return min(max(round(PAST_L2 / nbytes), 2), MOST_CALLS)


def tokens_label(count: int) -> str:
    return f"{count:,} token{'s' * (count > 1)}"
