"""Refuses a model or a layout from the config alone, while the weights are still downloading."""

from pathlib import Path

import torch
from msgspec.structs import replace

from moeserve.models.loading import Blueprint
from moeserve.models.splits import layout_meshes
from moeserve.parallel.records import read_placements
from moeserve.supervisor.child import Child
from moeserve_kernels.selection import Selector
from moeserve_kernels.target import Target


def check(child: Child) -> None:
    settings, parallel = child.settings, child.settings.parallel
    if parallel.expert_placement is not None:
        read_placements(Path(parallel.expert_placement), parallel.world_size)
    drafts = settings.runner.speculative_config
    model = replace(settings.model, model=str(child.folder), load_format="dummy")
    blueprint = Blueprint(model, settings.cache.block_size, draft_head=bool(drafts and drafts.uses_head))
    sizes = parallel.tensor_parallel_size, parallel.world_size if parallel.enable_expert_parallel else 1
    blueprint.check_split(*sizes)
    selector = Selector(Target(torch.device("meta")))
    with blueprint.weights(selector.target) as source:
        blueprint.build(source, selector, layout_meshes(*sizes))
