"""The expert layers that a server with given settings would hold, found from the config alone."""

from dataclasses import dataclass, field, replace

import torch

from moeserve.config import Settings
from moeserve.config.parallel import ParallelSettings
from moeserve.loader.model_loader import ModelLoader
from moeserve.loader.splits import layout_meshes
from moeserve.parallel.mesh import Group, Meshes
from moeserve.parallel.records import given_placements
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec


@dataclass
class _ShapeCollector(Selector):
    shapes: dict[str, ExpertsSpec] = field(default_factory=dict)

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        if isinstance(spec, ExpertsSpec):
            self.shapes.setdefault(EXPERTS.describe(spec), spec)
        return super().build(operation, spec)


def expert_shapes(settings: Settings) -> list[ExpertsSpec]:
    """The distinct ones of all ranks, the draft head's included, on the meta device."""
    ranks = _unlike_ranks(settings.parallel)
    loader = ModelLoader(settings.model, draft_head=settings.runner.needs_draft_head)
    loader.check_split(ranks[0].tensor.size, ranks[0].expert.size)
    collector = _ShapeCollector(Target(torch.device("meta")))
    for meshes in ranks:
        with loader.weights(collector.target) as source:
            loader.build(source, collector, meshes)
    return list(collector.shapes.values())


def _unlike_ranks(parallel: ParallelSettings) -> list[Meshes]:
    """An even split gives the first rank least and the last most. A placement may give any rank any count."""
    tensor_size, world = parallel.tensor_parallel_size, parallel.world_size
    if not parallel.enable_expert_parallel:
        return [layout_meshes(tensor_size, 1, last) for last in sorted({False, tensor_size > 1})]
    ranks, placements = {0, world - 1}, given_placements(parallel)
    if placements is not None:
        by_counts = {tuple(len(p.held[rank]) for p in placements.values()): rank for rank in range(world)}
        ranks.update(by_counts.values())
    redundant = parallel.eplb_config.num_redundant_experts if parallel.enable_eplb else 0
    first = replace(layout_meshes(tensor_size, world), placements=placements, redundant=redundant)
    return [replace(first, expert=Group(rank, world)) for rank in sorted(ranks)]
