"""Moves experts between ranks while they serve: `--enable-eplb`.

Every rank counts the same steps and sees the same loads, so all make the same move after the same step. A
move overwrites weights and a table in place, on the steps' own stream, so graphs stay valid.
"""

import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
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


@dataclass
class MovableLayer:
    name: str
    placement: Placement
    experts: Experts
    table: Tensor  # the expert map's, with LONGEST_ROUND columns
    counts: Tensor  # by place
    layout: str  # how this rank stores an expert. Only equal ones can be exchanged


class Rebalancer:
    def __init__(self, settings: RebalanceSettings, group: Group, tensor_size: int) -> None:
        self.layers: list[MovableLayer] = []
        self._settings, self._group, self._tensor_size = settings, group, tensor_size
        self._steps: Iterator[int] = repeat(0)

    def start(self) -> None:
        if not self.layers:
            return
        layouts = self.layers[0].counts.new_tensor([zlib.crc32(x.layout.encode()) for x in self.layers])
        # An all-to-all, so that NCCL connects the ranks now and not in the first move.
        theirs = self._group.all_to_all(layouts.repeat(self._group.size, 1))()
        alike = (theirs == layouts).all(dim=0).tolist()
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
            counts = self._group.all_gather(own).sum(dim=0).to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream().record_event() if own.is_cuda else None
            yield from repeat(0, STEPS_IN_FLIGHT)
            if copied:
                copied.synchronize()
            for layer, part in zip(
                self.layers, counts.split([len(x.counts) for x in self.layers]), strict=True
            ):
                by_place = part.tolist()
                yield from self._balance(
                    layer, [sum(by_place[p] for p in own) for own in layer.placement.places]
                )

    def _balance(self, layer: MovableLayer, loads: Sequence[int]) -> Iterator[int]:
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
                yield self._move(layer, moves)

    def _move(self, layer: MovableLayer, moves: Sequence[Move]) -> int:
        """No rank sends or takes more than one expert."""
        group, stride = self._group, layer.placement.places_per_rank
        sent, due = [0] * group.size, [0] * group.size
        outgoing, slot = layer.table.new_empty(0, dtype=torch.uint8), None
        sizes = [part.nbytes for part in layer.experts.weights_of(0)]
        for source, destination in moves:
            if source // stride == group.rank:
                parts = layer.experts.weights_of(source % stride)
                outgoing = torch.cat([part.reshape(-1).view(torch.uint8) for part in parts])
                sent[destination // stride] = sum(sizes)
            if destination // stride == group.rank:
                slot, due[source // stride] = destination % stride, sum(sizes)
        incoming = group.all_to_all(outgoing, sent, due)()
        if slot is not None:
            for part, data in zip(layer.experts.weights_of(slot), incoming.split(sizes), strict=True):
                part.copy_(data.clone().view(part.dtype).view(part.shape))  # the clone is aligned
            layer.experts.reload(slot)
        layer.placement, replica = moved(layer.placement, moves), group.rank // self._tensor_size
        turns = layer.placement.turns(replica, LONGEST_ROUND)
        layer.table.copy_(torch.tensor(turns, dtype=torch.int32, pin_memory=layer.table.is_cuda), True)
        return sum(move.destination // stride // self._tensor_size == replica for move in moves)
