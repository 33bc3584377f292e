"""Finds the next few copies of experts that even out a layer's load.

All arithmetic is on integers, so that every rank finds the same moves on any CPU.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moeserve.parallel.placement import LONGEST_ROUND, Placement

TOTAL_LOAD = 2**24  # loads are scaled to this, so that their squares fit 64 bits


class Move(NamedTuple):
    """The expert at one place is copied over the one at another."""

    source: int
    destination: int


def moved(placement: Placement, moves: Sequence[Move]) -> Placement:
    """The moves happen at once."""
    held, stride = [list(experts) for experts in placement.held], placement.places_per_rank
    for source, destination in moves:
        held[destination // stride][destination % stride] = placement.held[source // stride][source % stride]
    return Placement(held)


def best_moves(placement: Placement, counts: Sequence[int]) -> list[Move]:
    """The next step down in the sum of squared loads, if there is one. `counts` is by expert.

    The sum is over the ranks and over the places. By ranks alone, a hot expert's first copy may gain nothing.
    """
    total = max(sum(counts), 1)
    loads = np.array([count * TOTAL_LOAD // total for count in counts])
    cost, gain, moves = _best_relief(placement, loads)
    if gain <= 0 and (moves := _make_room(placement, loads)):
        later_cost, later_gain, _ = _best_relief(moved(placement, moves), loads)
        gain = cost - (later_cost - later_gain)
    return moves if gain > 0 else []


def _make_room(placement: Placement, loads: np.ndarray) -> list[Move]:
    """Swaps a spare copy onto the lightest rank, which without one cannot take a copy of a hot expert."""
    places, stride = placement.places, placement.places_per_rank
    shares = [int(load) // len(own) for load, own in zip(loads, places, strict=True)]
    burdens = [sum(shares[expert] for expert in own) for own in placement.held]
    own = placement.held[lightest := burdens.index(min(burdens))]
    spares = [expert for expert, copies in enumerate(places) if len(copies) > 1 and expert not in own]
    singles = [index for index, expert in enumerate(own) if len(places[expert]) == 1]
    if not spares or not singles:
        return []
    there = places[min(spares, key=shares.__getitem__)][0]
    here = lightest * stride + min(singles, key=lambda index: shares[own[index]])
    return [Move(there, here), Move(here, there)]


def _best_relief(placement: Placement, loads: np.ndarray) -> tuple[int, int, list[Move]]:
    """The sum of squares, and how much the best of these takes off it, with its moves.

    Either the busiest rank swaps an expert, or one of its experts gets a copy in place of another's spare.
    """
    places = np.concatenate(placement.places)
    copies = np.array([len(own) for own in placement.places])
    experts, homes = np.repeat(np.arange(len(loads)), copies), places // placement.places_per_rank
    holds = np.zeros((len(loads), len(placement.held)), np.int64)
    holds[experts, homes] = 1
    shares = loads // copies
    burdens = np.zeros(len(placement.held), np.int64)
    np.add.at(burdens, homes, shares[experts])
    busiest = burdens.argmax()

    # Rows are the busiest rank's places, and columns all places.
    (rows,) = np.nonzero(homes == busiest)
    hot = experts[rows]
    absent = holds[hot][:, homes] == 0
    shift = shares[hot, None] - shares[experts]
    swaps = (
        2 * shift * (burdens[busiest] - burdens[homes] - shift) * (absent & (holds[experts, busiest] == 0))
    )

    (spare,) = np.nonzero(copies[experts] > 1)
    cold = experts[spare]
    thinner, thicker = loads[hot] // (copies[hot] + 1), loads[cold] // (copies[cold] - 1)
    after = burdens + (holds[hot] * (thinner - shares[hot])[:, None])[:, None]
    after = after + holds[cold] * (thicker - shares[cold])[:, None]
    after[:, np.arange(len(spare)), homes[spare]] += thinner[:, None] - thicker
    additions = np.zeros_like(swaps)
    additions[:, spare] = (burdens**2).sum() - (after**2).sum(axis=2)
    additions[:, spare] += (loads[hot] * (shares[hot] - thinner))[:, None] - loads[cold] * (
        thicker - shares[cold]
    )
    additions *= absent & (copies[hot] < LONGEST_ROUND)[:, None]

    gains = np.stack((additions, swaps))
    swap, row, column = np.unravel_index(gains.argmax(), gains.shape)
    there = Move(int(places[rows[row]]), int(places[column]))
    moves = [there, Move(there.destination, there.source)] if swap else [there]
    return int((burdens**2).sum() + (loads * shares).sum()), int(gains.max()), moves
