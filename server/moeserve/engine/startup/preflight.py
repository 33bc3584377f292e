"""Refuses a model or a layout from the config alone, while the weights are still downloading."""

import torch
from msgspec.structs import replace

from moeserve.ipc.child import Child
from moeserve.loader.model_loader import ModelLoader
from moeserve.loader.splits import layout_meshes
from moeserve.parallel.records import given_placements
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target


def check(child: Child) -> None:
    settings, parallel = child.settings, child.settings.parallel
    given_placements(parallel)
    model = replace(settings.model, model=str(child.folder), load_format="dummy")
    blueprint = ModelLoader(model, settings.cache.block_size, draft_head=settings.runner.needs_draft_head)
    sizes = parallel.tensor_parallel_size, parallel.world_size if parallel.enable_expert_parallel else 1
    blueprint.check_split(*sizes)
    selector = Selector(Target(torch.device("meta")))
    with blueprint.weights(selector.target) as source:
        blueprint.build(source, selector, layout_meshes(*sizes))
