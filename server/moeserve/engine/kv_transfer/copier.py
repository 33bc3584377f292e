"""One rank's transfers, of whichever kinds the settings ask for."""

import hashlib
import json
import logging
from ipaddress import ip_address
from pathlib import Path

import torch

from moeserve.checkpoint.json_file import read_json
from moeserve.config import Settings
from moeserve.engine.kv_transfer.host import HostMemory
from moeserve.engine.kv_transfer.nixl import NixlPuller
from moeserve.engine.kv_transfer.side_channel import resolve
from moeserve.engine.runner.runner import ModelRunner
from moeserve.engine.startup import sizing
from moeserve.engine.startup.memory import GIB, host_available
from moeserve.errors import StartupError
from moeserve.scheduler.transfers import Finished, Transfer

logger = logging.getLogger(__name__)


class RankCopier:
    """`rank` counts over the whole server."""

    def __init__(self, settings: Settings, runner: ModelRunner, folder: Path, rank: int = 0) -> None:
        kv, ranks = settings.kv, settings.parallel.tensor_parallel_size
        self._memory = _host_memory(settings, runner, rank) if kv.host_bytes(ranks) else None
        self._puller = None
        if kv.nixl:
            local_only = ip_address(resolve(kv.kv_transfer_host)).is_loopback and not kv.kv_transfer_peers
            self._puller = NixlPuller(runner.pools, runner.device, rank % ranks, ranks, local_only)
        self._movers = [each for each in (self._memory, self._puller) if each]
        self.host = self._memory.capacity if self._memory else None
        self.manifest = self._puller.manifest if self._puller else b""
        self.traits = _traits(settings, runner, folder) if kv.nixl else {}

    def start(self, transfer: Transfer) -> None:
        mover = self._puller if transfer.kind == "pull" else self._memory
        assert mover is not None
        mover.start(transfer)

    def finished(self) -> list[Finished]:
        return [finished for mover in self._movers for finished in mover.finished()]

    def close(self) -> None:
        for mover in self._movers:
            mover.close()


def check_host_budget(settings: Settings) -> None:
    """Before the weights load, when no rank of this node has pinned its share yet."""
    parallel = settings.parallel
    needed = settings.kv.host_bytes(parallel.tensor_parallel_size) * parallel.world_size // parallel.nnodes
    if needed and needed > (free := host_available()):
        raise StartupError(
            f"The cache in host memory needs {needed / GIB:.1f} GiB on this node, but {free / GIB:.1f} GiB "
            "are free: lower --kv-offloading-size."
        )


def _host_memory(settings: Settings, runner: ModelRunner, rank: int) -> HostMemory:
    pools, budget = runner.pools, settings.kv.host_bytes(settings.parallel.tensor_parallel_size)
    costs = sizing.Costs(*(sum(each.entry_bytes for each in kind) for kind in (pools.pages, pools.snapshots)))
    pages, snapshots = sizing.divide_host(costs, budget)
    memory = HostMemory(pools, runner.device, pages, snapshots)
    if rank == 0:
        logger.info(
            "Host memory holds %s more tokens%s.",
            f"{pages * runner.capacity.page_size:,}",
            f" and {snapshots:,} snapshots" * (snapshots > 0),
        )
    return memory


def _traits(settings: Settings, runner: ModelRunner, folder: Path) -> dict[str, str]:
    """What must be alike for one worker's cache to be right in another, beyond the shapes of its pools."""
    capacity, model = runner.capacity, settings.model
    config = json.dumps(read_json(folder / "config.json") | model.hf_overrides, sort_keys=True)
    traits = {
        "--served-model-name": (settings.api.served_model_name or (model.model,))[0],
        "the digest of config.json": hashlib.sha256(config.encode()).hexdigest()[:12],
        "--block-size": str(capacity.page_size),
        "--kv-cache-dtype": settings.cache.kv_cache_dtype.removesuffix("_e4m3"),
        "--speculative-config": "a draft head" if capacity.rows_look_ahead else "no draft head",
    }
    if capacity.has_slot_state:  # its layout is the kernel's own, and has room to undo drafts
        on_gpu = runner.device.type == "cuda"
        kind = "sm_{}{}".format(*torch.cuda.get_device_capability(runner.device)) if on_gpu else "cpu"
        traits |= {"the GPU's architecture": kind, "num_speculative_tokens": str(capacity.max_drafts)}
    return traits
