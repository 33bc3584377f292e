"""Moves experts between ranks while they serve: `--enable-eplb`.

Every rank counts the same steps and sees the same loads, so all make the same move after the same step. An
expert travels into spare memory while steps go on, by a communicator that they do not use. A few steps later
every rank switches: it overwrites the weights and the expert map in place, so graphs stay valid.
"""

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from math import sqrt

import torch
from torch import Tensor

from moeserve.config.parallel import RebalanceSettings
from moeserve.parallel.group import Group
from moeserve.parallel.moves import Move, best_moves, moved
from moeserve.parallel.placement import LONGEST_ROUND, Placement
from moeserve_kernels.ops.moe.experts import Experts

log = logging.getLogger(__name__)

# A layer's moves must take this share of the mean load off its busiest rank, and more than chance would.
LEAST_GAIN = 0.03
NOISE_DEVIATIONS = 2
EVEN_ENOUGH = 1.01
STEPS_IN_FLIGHT = 2
# An expert has this many steps to arrive. As many layers take turns, so each step can start or end a move.
COPY_STEPS = 3


@dataclass
class MovableLayer:
    name: str
    placement: Placement
    experts: Experts
    table: Tensor  # the expert map's, with LONGEST_ROUND columns
    counts: Tensor  # by place
    layout: str  # how this rank stores an expert. Only equal ones can be exchanged


class Rebalancer:
    def __init__(
        self, settings: RebalanceSettings, group: Group, background: Group, tensor_size: int
    ) -> None:
        """`background` has the same ranks as `group`, and a transport of its own."""
        self.layers: list[MovableLayer] = []
        self._settings, self._tensor_size = settings, tensor_size
        self._group, self._background = group, background
        self._steps: Iterator[int] = repeat(0)

    def start(self) -> None:
        if not self.layers:
            return
        layouts = self.layers[0].counts.new_tensor([zlib.crc32(x.layout.encode()) for x in self.layers])
        alike = (self._group.all_gather(layouts) == layouts).all(dim=0).tolist()
        if unlike := [layer.name for layer, same in zip(self.layers, alike, strict=True) if not same]:
            log.warning("Ranks store %s in different ways, so those do not move.", ", ".join(unlike))
        self.layers = list(compress(self.layers, alike))
        if self.layers:
            self._steps = self._run()

    def end_step(self) -> int:
        """Every rank calls this once a step. Gives the number of experts that its tensor group took in."""
        return next(self._steps)

    def _run(self) -> Iterator[int]:
        """Each yield waits for a step, so planning and moving are both spread over many."""
        interval = self._settings.step_interval
        window = min(self._settings.window_size, interval)
        while True:
            yield from repeat(0, interval - window)
            before = torch.cat([layer.counts for layer in self.layers])
            yield from repeat(0, window)
            own = torch.cat([layer.counts for layer in self.layers]) - before
            # Each rank of a tensor group counts all its tokens, which would make chance look like skew.
            total = self._group.all_gather(own).sum(dim=0) // self._tensor_size
            counts = total.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if own.is_cuda else None
            yield from repeat(0, STEPS_IN_FLIGHT)
            if copied:
                copied.synchronize()
            layers = list(map(self._balance, self.layers, counts.split([len(x.counts) for x in self.layers])))
            lanes = [chain(*layers[first::COPY_STEPS]) for first in range(COPY_STEPS)]
            busy = True
            while busy:
                busy = False
                for lane in lanes:
                    taken = next(lane, None)
                    busy |= taken is not None
                    yield taken or 0

    def _balance(self, layer: MovableLayer, counts: Tensor) -> Iterator[int]:
        by_place = counts.tolist()
        loads = [sum(by_place[place] for place in own) for own in layer.placement.places]
        trial = layer.placement
        plan: list[list[Move]] = []
        mean, peaks = sum(loads) / self._group.size, [max(trial.rank_loads(loads))]
        while (
            peaks[-1] > EVEN_ENOUGH * mean and len(plan) < len(loads) and (moves := best_moves(trial, loads))
        ):
            trial = moved(trial, moves)
            plan.append(moves)
            peaks.append(max(trial.rank_loads(loads)))
            yield 0
        if peaks[0] - min(peaks) > max(LEAST_GAIN * mean, NOISE_DEVIATIONS * sqrt(mean)):
            for moves in plan[: peaks.index(min(peaks))]:
                yield from self._move(layer, moves)

    def _move(self, layer: MovableLayer, moves: Sequence[Move]) -> Iterator[int]:
        """No rank sends or takes more than one expert. The one that is replaced serves until the switch."""
        group, stride = self._background, layer.placement.places_per_rank
        sent, due = [0] * group.size, [0] * group.size
        given = taken = None
        for source, destination in moves:
            if source // stride == group.rank:
                given, sent[destination // stride] = source % stride, 1
            if destination // stride == group.rank:
                taken, due[source // stride] = destination % stride, 1
        rows = (part.reshape(1, -1).view(torch.uint8) for part in layer.experts.weights_of(given or 0))
        arrivals = [group.all_to_all(row[: sum(sent)], sent, due) for row in rows]
        yield 0
        arrived = [arrival() for arrival in arrivals]  # a sender waits too, since it may overwrite its rows
        if taken is not None:
            for part, row in zip(layer.experts.weights_of(taken), arrived, strict=True):
                part.copy_(row.view(part.dtype).view(part.shape))
            layer.experts.reload(taken)
        layer.placement, replica = moved(layer.placement, moves), group.rank // self._tensor_size
        turns = layer.placement.turns(replica, LONGEST_ROUND)
        layer.table.copy_(torch.tensor(turns, dtype=torch.int32, pin_memory=layer.table.is_cuda), True)
        yield sum(move.destination // stride // self._tensor_size == replica for move in moves)
