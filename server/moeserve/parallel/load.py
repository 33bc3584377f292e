"""Counts the tokens that each expert gets. The counting is done on the device, and read without waiting."""

import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.parallel import records
from moeserve.parallel.group import Group
from moeserve.parallel.placement import Placement, imbalance
from moeserve.parallel.rebalance import Rebalancer

log = logging.getLogger(__name__)

WINDOW_STEPS = 16
SAVE_SECONDS = 30


class Recorder:
    """Adds one rank's counts to the totals in a folder, and keeps each of the first `max_steps` steps."""

    def __init__(self, folder: Path, rank: int, ranks: int, max_steps: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._load_file = folder / records.LOAD_NAME.format(rank=rank)
        self._steps_file = folder / records.STEPS_NAME.format(rank=rank)
        self._max_steps, self._saved_steps = max_steps, 0
        self._steps: list[Tensor] = []  # the totals after each
        self._saved_totals: np.ndarray | int = 0
        self._due, self._unsaved = 0.0, False
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise StartupError(f"Cannot record expert load in {folder}: {error.strerror}.") from error

    def end_step(self, load: "ExpertLoad") -> None:
        if len(self._steps) < self._max_steps:
            self._steps.append(load.totals().to("cpu", non_blocking=True))
            if len(self._steps) == self._max_steps:
                self._due = 0.0
        self._unsaved = True
        self.save_if_due(load)

    def save_if_due(self, load: "ExpertLoad") -> None:
        if self._unsaved and time.monotonic() > self._due:
            self.save(load)

    def save(self, load: "ExpertLoad") -> None:
        self._due, self._unsaved = time.monotonic() + SAVE_SECONDS, False
        totals = load.totals().cpu().numpy()  # waits for the copies of the steps too
        new = totals - self._saved_totals
        layers = {
            name: records.LayerLoad(experts.tolist(), ranks)
            for (name, experts), ranks in zip(load.by_expert(new).items(), load.by_rank(new), strict=True)
        }
        try:
            if new.any() or not self._load_file.exists():
                records.add_load(self._load_file, layers)
                self._saved_totals = totals
            if len(self._steps) > self._saved_steps:
                if not self._saved_steps:
                    records.set_aside_steps(self._steps_file.parent, self._rank, self._ranks)
                steps = np.diff(torch.stack(self._steps).numpy(), axis=0, prepend=0)
                by_layer = {name: x.astype(np.int32, order="C") for name, x in load.by_expert(steps).items()}
                records.write_steps(self._steps_file, by_layer)
                self._saved_steps = len(steps)
                log.info("%s holds %d of %d steps.", self._steps_file, len(steps), self._max_steps)
        except OSError as error:
            log.warning("The expert load was not saved: %s.", error)


class ExpertLoad:
    """A counter for every physical expert of every layer. With no layer to watch, it costs nothing."""

    def __init__(
        self,
        group: Group | None = None,
        recorder: Recorder | None = None,
        rebalancer: Rebalancer | None = None,
    ) -> None:
        self.imbalance: float | None = None  # over the last window of steps
        self.moves = 0  # experts that this tensor group took in after the last step
        self.recorder, self.rebalancer = recorder, rebalancer
        self._group = group or Group()
        self._placements: dict[str, Placement] = {}
        self._counters: list[Tensor] = []
        self._steps = 0
        self._warm_up: Tensor | None = None  # the counts at the start; none while there is nothing to do
        self._window_start: Tensor | int = 0
        self._window: tuple[Tensor, torch.cuda.Event | None] | None = None  # on its way to the host

    def watch(self, layer: str, placement: Placement, device: torch.device) -> Tensor:
        """The counters to which that layer adds its top-k choices."""
        places = len(placement.held) * placement.places_per_rank
        self._placements[layer] = placement
        self._counters.append(torch.zeros(places, dtype=torch.int64, device=device))
        return self._counters[-1]

    def start(self) -> None:
        """Steps and tokens before this call are the warm-up, and do not count."""
        if self._counters:
            self._warm_up = torch.cat(self._counters)
        if self.rebalancer:
            self.rebalancer.start()

    def end_step(self) -> None:
        """Every rank calls this once a step, since the last step of a window is a collective."""
        if self._warm_up is None:
            return
        self._steps += 1
        if self._group.size > 1 and self._steps % WINDOW_STEPS == 0:
            self._close_window()
        if self._window and (self._window[1] is None or self._window[1].query()):
            self.imbalance, self._window = imbalance(self.by_rank(self._window[0].numpy())), None
        if self.recorder:
            self.recorder.end_step(self)
        if self.rebalancer:
            self.moves = self.rebalancer.end_step()

    def idle(self) -> None:
        if self.recorder:
            self.recorder.save_if_due(self)

    def save(self) -> None:
        if self.recorder and self._warm_up is not None:
            self.recorder.save(self)

    def totals(self) -> Tensor:
        """The tokens that this rank has sent to each physical expert, layer after layer."""
        assert self._warm_up is not None
        return torch.cat(self._counters) - self._warm_up

    def by_rank(self, counts: np.ndarray) -> list[list[int]]:
        return [part.reshape(self._group.size, -1).sum(axis=1).tolist() for part in self._by_layer(counts)]

    def by_expert(self, counts: np.ndarray) -> dict[str, np.ndarray]:
        """Sums the copies of each expert on the last axis."""
        sums = {}
        for (name, placement), part in zip(self._placements.items(), self._by_layer(counts), strict=True):
            starts = np.cumsum([0, *map(len, placement.places[:-1])])
            in_expert_order = [place for places in placement.places for place in places]
            sums[name] = np.add.reduceat(part[..., in_expert_order], starts, axis=-1)
        return sums

    def _by_layer(self, counts: np.ndarray) -> list[np.ndarray]:
        return np.split(
            counts, np.cumsum([len(counter) for counter in self._counters[:-1]], dtype=int), axis=-1
        )

    def _close_window(self) -> None:
        totals = self.totals()
        window = self._group.all_reduce((totals - self._window_start).float())
        on_host = window.to("cpu", non_blocking=True)
        self._window = on_host, torch.cuda.current_stream().record_event() if window.is_cuda else None
        self._window_start = totals
