"""Lets one half of a step compute while the other half's tokens cross the network.

Work that exchanges tokens is a generator, which yields once it has started an exchange and before it waits
for it. The halves take turns on one thread and one CUDA stream, so no two of their kernels run at once.
"""

from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")

# Every rank yields at the same points, or their collectives would not match.
Resumable = Generator[None, None, T]


def complete(work: Resumable[T]) -> T:
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result


def take_turns(works: Sequence[Resumable[T]]) -> list[T]:
    """Resumes each in turn, so that none ever gets ahead of one before it."""
    results: dict[int, T] = {}
    while len(results) < len(works):
        for index, work in enumerate(works):
            try:
                next(work)
            except StopIteration as end:
                results.setdefault(index, end.value)
    return [results[index] for index in range(len(works))]
