"""A rank's process."""

import gc
import signal

from msgspec.structs import replace

from moeserve.engine.kv_transfer.copier import RankCopier, check_host_budget
from moeserve.engine.serving import take_steps
from moeserve.engine.startup.build import build_runner
from moeserve.engine.startup.footprint import settle_layout
from moeserve.ipc.child import Child
from moeserve.parallel.startup import build_meshes

# The loop makes few reference cycles, and one young-generation GC costs as much as a small step.
YOUNG_OBJECTS_BEFORE_COLLECTION = 100_000


def serve(child: Child) -> None:
    # A service manager may signal every process at once, and the API needs the ranks while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    named = child.settings.model
    settings = replace(child.settings, model=replace(named, model=str(child.folder)))
    check_host_budget(settings)
    child.settings = settings = settle_layout(settings)
    meshes = build_meshes(settings, child.index)
    runner = build_runner(settings, child.folder, meshes, child.progress)
    copier = None
    if settings.kv.kv_offloading_size or settings.kv.kv_transfer_config:
        copier = RankCopier(replace(settings, model=named), runner, child.folder, child.index)
    gc.collect()
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS_BEFORE_COLLECTION)
    take_steps(runner, child, copier)
    if copier:
        copier.close()
    meshes.close()
