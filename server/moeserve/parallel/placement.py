"""Which ranks hold which experts, and how to choose that from a recorded load."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import lcm

from moeserve.errors import StartupError

# Copies take turns over this many tokens at most.
LONGEST_ROUND = 60


@dataclass(frozen=True)
class Placement:
    """One layer's experts. A place is a physical expert: rank * places_per_rank + its index on that rank."""

    held: Sequence[Sequence[int]]  # by rank

    @classmethod
    def even(cls, experts: int, ranks: int) -> "Placement":
        """Consecutive experts share a rank, which keeps DeepSeek's routing groups together."""
        if ranks > experts:
            raise StartupError(
                f"{experts} experts cannot be spread over {ranks} ranks: "
                "use fewer ranks, or leave out --enable-expert-parallel."
            )
        return cls([range(experts * rank // ranks, experts * (rank + 1) // ranks) for rank in range(ranks)])

    @classmethod
    def balanced(cls, loads: Sequence[int], ranks: int, redundant: int) -> "Placement":
        """Copy the hottest experts, then deal all out, heaviest first, to the lightest ranks with room."""
        copies = _count_copies(loads, ranks, redundant)
        room = [len(share) for share in cls.even(sum(copies), ranks).held]
        held: list[list[int]] = [[] for _ in range(ranks)]
        burdens = [0.0] * ranks
        for expert in sorted(range(len(loads)), key=lambda expert: -loads[expert] / copies[expert]):
            with_room = (rank for rank in range(ranks) if len(held[rank]) < room[rank])
            homes = heapq.nsmallest(
                copies[expert], with_room, key=lambda rank: (burdens[rank], len(held[rank]))
            )
            for rank in homes:
                held[rank].append(expert)
                burdens[rank] += loads[expert] / len(homes)
        return cls([sorted(experts) for experts in held])

    @cached_property
    def places_per_rank(self) -> int:
        return max(map(len, self.held))

    @cached_property
    def places(self) -> list[list[int]]:
        """The places of each expert's copies."""
        places: list[list[int]] = [[] for _ in range(1 + max(map(max, self.held)))]
        for rank, experts in enumerate(self.held):
            for index, expert in enumerate(experts):
                places[expert].append(rank * self.places_per_rank + index)
        return places

    def with_spares(self, redundant: int) -> "Placement":
        """More copies, of no expert in particular, on the ranks that hold the fewest."""
        held, experts = [list(own) for own in self.held], len(self.places)
        for _ in range(min(redundant, experts * len(held) - sum(map(len, held)))):
            own = min(held, key=len)
            own.append(next(e % experts for e in range(own[-1], own[-1] + experts) if e % experts not in own))
        return Placement(held)

    def turns(self, first: int, length: int | None = None) -> list[list[int]]:
        """For each expert, the place that serves each token of a round, starting from copy `first`."""
        counts = list(map(len, self.places))
        length = length or min(lcm(*counts), max(LONGEST_ROUND, *counts))
        return [[places[(first + turn) % len(places)] for turn in range(length)] for places in self.places]

    def rank_loads(self, loads: Sequence[int]) -> list[float]:
        """What each rank gets if copies share their expert's load equally."""
        return [sum(loads[expert] / len(self.places[expert]) for expert in experts) for experts in self.held]


def imbalance(rank_loads: Sequence[Sequence[float]]) -> float | None:
    """The busiest rank's load over the mean, for [layers, ranks]. Each layer waits for its own busiest."""
    mean = sum(sum(loads) / len(loads) for loads in rank_loads)
    return sum(map(max, rank_loads)) / mean if mean else None


def _count_copies(loads: Sequence[int], ranks: int, redundant: int) -> list[int]:
    copies = [1] * len(loads)
    for _ in range(min(redundant, len(loads) * (ranks - 1))):
        short = (expert for expert in range(len(loads)) if copies[expert] < ranks)
        copies[max(short, key=lambda expert: loads[expert] / copies[expert])] += 1
    return copies
