"""Refuses a model or a layout before its weights are downloaded, from its config and tensor headers."""

from moeserve.engine.startup.footprint import settle_layout
from moeserve.ipc.child import Child
from moeserve.loader.model_loader import ModelLoader
from moeserve.parallel.records import given_placements


def check(child: Child) -> None:
    given_placements(child.settings.parallel)
    loader = ModelLoader.of(child.settings)
    parallel = settle_layout(child.settings, loader).parallel
    loader.check_split(
        parallel.tensor_parallel_size, parallel.world_size if parallel.enable_expert_parallel else 1
    )
