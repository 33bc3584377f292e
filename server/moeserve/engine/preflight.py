"""Refuses a model from its config alone, while its weights are still downloading."""

from msgspec.structs import replace

from moeserve.models.loading import Blueprint
from moeserve.supervisor.child import Child


def check(child: Child) -> None:
    Blueprint(replace(child.settings.model, model=str(child.folder)), child.settings.cache.block_size)
