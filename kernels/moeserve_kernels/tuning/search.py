"""Searches one token bucket's tiles, then judges the winners on routing that they have not seen."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moeserve_kernels.core.operation import probe_rows, relative_error
from moeserve_kernels.core.selection import allowed_error
from moeserve_kernels.formats.activations import in_format
from moeserve_kernels.ops.gemm.base import ExpertGroups, load_of
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec
from moeserve_kernels.ops.moe.experts.fused import FusedExperts
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.tuning.traffic import Traffic

STEPS = 8  # to search on, and as many again to judge on
ROUNDS = 7
LEAST_GAIN = 0.01
MOST_NOISE = 0.15  # an idle card stays under half of this
CHECKED_TOKENS = 4

Pair = tuple[Any, Any]  # the tiles of gate and up, and of down
# Prepares work, and returns a function that runs it and gives the seconds taken.
Stopwatch = Callable[[Callable[[], object]], Callable[[], float]]


@dataclass(frozen=True)
class Verdict:
    tiles: Pair
    default_seconds: float
    tuned_seconds: float
    noise_seconds: float
    outputs_match: bool

    @property
    def wins(self) -> bool:
        margin = max(self.noise_seconds, LEAST_GAIN * self.default_seconds)
        return self.outputs_match and self.default_seconds - self.tuned_seconds > margin

    @property
    def is_too_noisy(self) -> bool:
        """A winner may have been missed, as when other work shares the GPU."""
        return not self.wins and self.noise_seconds > MOST_NOISE * self.default_seconds


class BucketSearch:
    """Whole layers are timed, since a tile also decides whether rows must be sorted or quantised apart."""

    def __init__(self, experts: FusedExperts, spec: ExpertsSpec, tokens: int, traffic: Traffic) -> None:
        self._experts, self._spec, target = experts, spec, experts.target
        routings = traffic.routings(spec, tokens, 2 * STEPS, target.device)
        self._seen, self._held_out = routings[:STEPS], routings[STEPS:]
        self._x = probe_rows(target, max(len(routing.experts) for routing in routings), spec.gate.shape[2])
        self.load = load_of(tokens, ExpertGroups(routings[0].experts, spec.routed_share))
        self.gemms = experts.gate_up, experts.down
        self._default: Pair = (experts.gate_up.default_tile(self.load), experts.down.default_tile(self.load))

    def launch_candidates(self) -> None:
        for tiles in (
            *self._alike(),
            *self._neighbours(self._default, 0),
            *self._neighbours(self._default, 1),
        ):
            self._work(tiles, self._seen[:1])()

    def run(self, stopwatch: Stopwatch) -> Verdict:
        best = self._fastest([self._default, *self._alike()], stopwatch)
        for side in range(2):
            best = self._fastest(self._neighbours(best, side), stopwatch)
        return self._judge(best, stopwatch)

    def _fastest(self, pairs: Sequence[Pair], stopwatch: Stopwatch) -> Pair:
        times = {}
        for tiles in pairs:
            with suppress(Exception):  # a tile that the card cannot compile or hold is simply no winner
                measure = stopwatch(self._work(tiles, self._seen))
                times[tiles] = min(measure(), measure())
        return min(times, key=times.__getitem__, default=pairs[0])

    def _alike(self) -> list[Pair]:
        """Some tiles only pay if both GEMMs have them, which no change of one side would find."""
        first, second = (gemm.candidate_tiles(self.load) for gemm in self.gemms)
        return [(tile, tile) for tile in first if tile in second]

    def _neighbours(self, tiles: Pair, side: int) -> list[Pair]:
        candidates = self.gemms[side].candidate_tiles(self.load)
        return [
            (tile, tiles[1]) if side == 0 else (tiles[0], tile)
            for tile in dict.fromkeys([tiles[side], *candidates])
        ]

    def _work(self, tiles: Pair, routings: Sequence[Routing]) -> Callable[[], list[Tensor]]:
        inputs = [in_format(self._x[: len(r.experts)], self._experts.input_format) for r in routings]

        def work() -> list[Tensor]:
            for gemm, tile in zip(self.gemms, tiles, strict=True):
                gemm.tiles[self.load] = tile
            return list(map(self._experts, inputs, routings))

        return work

    def _judge(self, tiles: Pair, stopwatch: Stopwatch) -> Verdict:
        """The two take turns, so that a drifting clock slows both alike."""
        watches = [stopwatch(self._work(pair, self._held_out)) for pair in (self._default, tiles)]
        default, tuned = zip(*([watch() / STEPS for watch in watches] for _ in range(ROUNDS)), strict=True)
        noise = 2 * statistics.stdev(a - b for a, b in zip(default, tuned, strict=True))
        return Verdict(
            tiles, statistics.median(default), statistics.median(tuned), noise, self._matches(tiles)
        )

    def _matches(self, tiles: Pair) -> bool:
        """Checks the tokens with the most local experts: a rank may get none, and the reference is slow."""
        routing = max(self._held_out, key=lambda routing: int((routing.experts >= 0).sum()))
        target = self._experts.target
        tokens = (routing.experts >= 0).sum(dim=1).argsort(descending=True)[:CHECKED_TOKENS]
        sample = Routing(routing.experts[tokens], routing.weights[tokens])
        truth, reference = (
            EXPERTS.reference(self._spec, on)(self._x[tokens].to(on.dtype), sample)
            for on in (target.exact(), target)
        )
        [ours] = self._work(tiles, [routing])()
        return relative_error(ours[tokens], truth) <= allowed_error(relative_error(reference, truth))
