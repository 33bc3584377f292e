"""The groups of ranks that share a layer's work."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from moeserve.config.parallel import DispatchMode
from moeserve.errors import StartupError
from moeserve.parallel.group import Group
from moeserve.parallel.links import Links
from moeserve.parallel.load import ExpertLoad
from moeserve.parallel.placement import Placement

__all__ = ["Group", "Meshes"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Meshes:
    tensor: Group = field(default_factory=Group)  # shards attention, dense MLPs and the output layer
    expert: Group = field(default_factory=Group)  # holds whole experts; if it is one rank, `tensor` cuts them
    host: Group = field(default_factory=Group)  # the ranks of both, on the CPU
    # `expert` as two groups: a token crosses to a node once, and only there fans out to its ranks.
    across_and_within_nodes: tuple[Group, Group] | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    ranks_on_device: int = 1
    dispatch: DispatchMode = "auto"
    placements: Mapping[str, Placement] | None = None  # by layer, if the user gave any
    redundant: int = 0  # spare copies in each other layer
    load: ExpertLoad = field(default_factory=ExpertLoad)
    links: Links | None = None  # between the GPUs of a node

    @property
    def exchanges_tokens(self) -> bool:
        """Whether tokens travel. They need not where every expert's rank has them already."""
        forced = self.dispatch != "auto" and self.expert.transport is not None
        return forced or self.expert.size > self.tensor.size

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold a decode step's collectives."""
        reads_on_host = self.expert.through_host or self.dispatch == "high-throughput"
        return self.tensor.capturable and not (self.dispatches_by_collectives and reads_on_host)

    @property
    def dispatches_by_collectives(self) -> bool:
        """Whether some layer's tokens travel by NCCL or gloo in every step. Ask once the model is built."""
        by_peers = self.links and self.links.carry_tokens and not self.across_and_within_nodes
        return self.exchanges_tokens and not by_peers

    def placement(self, layer: str, experts: int) -> Placement:
        if self.placements is None or layer not in self.placements:
            if self.placements is not None:
                log.warning("--expert-placement does not name %s, so its experts are spread evenly.", layer)
            return Placement.even(experts, self.expert.size).with_spares(self.redundant)
        if (placed := len(self.placements[layer].places)) != experts:
            raise StartupError(
                f"--expert-placement has {placed} experts for {layer}, and the model {experts}."
            )
        return self.placements[layer]

    def minimum(self, *values: int) -> list[int]:
        """The smallest of each value over all ranks that this one works with."""
        return self.host.minimum(*values)

    def close(self) -> None:
        self.load.save()
