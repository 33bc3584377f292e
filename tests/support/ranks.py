"""Runs a function on ranks that are real processes."""

import multiprocessing
import socket
from concurrent.futures import ProcessPoolExecutor, as_completed

import msgspec
import torch.distributed as dist

from moeserve.config import ParallelSettings, RunnerSettings, Settings, SupervisorSettings
from moeserve.engine.peers import Peers
from moeserve.parallel.startup import build_meshes

# Forking from one process that has imported these spares each rank seconds.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch", "triton", "pytest", "moeserve.loader.model_loader"])


def layout(dp=1, tp=1, ep=False, device="cpu", join_timeout=300, **parallel):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return Settings(
        parallel=msgspec.structs.replace(ParallelSettings(dp, tp, ep, master_port=port), **parallel),
        runner=RunnerSettings(device=device),
        supervisor=SupervisorSettings(join_timeout=join_timeout),
    )


def run_ranks(settings, work, *args, ranks=None):
    """What `work(meshes, rank, *args)` returns on each rank. The first failure ends them all."""
    ranks = ranks or range(settings.parallel.world_size)
    with ProcessPoolExecutor(len(ranks), FORKS) as pool:
        futures = [pool.submit(_run, settings, rank, work, args) for rank in ranks]
        try:
            for future in as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            for process in pool._processes.values():
                process.kill()


def _run(settings, rank, work, args):
    return work(build_meshes(settings, rank), rank, *args)


class Gathering(Peers):
    """Data-parallel ranks that meet in a collective at every turn of their loops, and need no sockets."""

    expects_round = True

    def __init__(self, meshes):
        super().__init__(None, [], [], max_delay_steps=0)
        self._host = meshes.host

    def _exchange(self, own):
        offers = [None] * self._host.size
        dist.all_gather_object(offers, own, self._host.transport)
        return offers[: self._host.rank] + offers[self._host.rank + 1 :]
