"""Gives a rank its device and joins it to the others."""

import logging
import os
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from moeserve.config import Settings
from moeserve.config.parallel import ParallelSettings
from moeserve.errors import StartupError
from moeserve.parallel.group import Group
from moeserve.parallel.links import Links
from moeserve.parallel.load import ExpertLoad, Recorder
from moeserve.parallel.mesh import Meshes
from moeserve.parallel.network import why_nccl_uses_tcp
from moeserve.parallel.rebalance import Rebalancer
from moeserve.parallel.records import given_placements
from moeserve.parallel.rendezvous import meet
from moeserve_kernels.core.target import Target

log = logging.getLogger(__name__)


def build_meshes(settings: Settings, rank: int) -> Meshes:
    """`rank` is data-parallel index * tensor-parallel size + tensor-parallel index."""
    parallel = settings.parallel
    local_ranks = parallel.world_size // parallel.nnodes
    device, sharers = _claim_device(settings.runner.device, rank % local_ranks, local_ranks)
    meshes = Meshes(
        device=device,
        ranks_on_device=sharers,
        dispatch=parallel.expert_dispatch,
        placements=given_placements(parallel),
    )
    recorder = _recorder(parallel, rank)
    # Forcing a mode takes even a lone rank through the transport, so that one GPU can try it.
    shares_experts = bool(parallel.enable_expert_parallel) and (
        parallel.world_size > 1 or parallel.expert_dispatch != "auto"
    )
    if shares_experts or parallel.tensor_parallel_size > 1:
        meshes = _join(meshes, settings, rank, shares_experts)
        if device.type == "cuda" and not parallel.disable_custom_all_reduce:
            meshes = _link(meshes, settings, local_ranks)
    load = ExpertLoad(meshes.expert, recorder, _rebalancer(settings, meshes, rank))
    return replace(meshes, redundant=redundant_experts(settings, meshes.expert.size), load=load)


def redundant_experts(settings: Settings, ranks: int) -> int:
    """The spare copies in each layer, if so many ranks share the experts."""
    rebalances = settings.parallel.enable_eplb and not _why_experts_stay(settings, ranks)
    return settings.parallel.eplb_config.num_redundant_experts if rebalances else 0


def _why_experts_stay(settings: Settings, ranks: int) -> str | None:
    if ranks == 1:
        return "no ranks share experts"
    if settings.runner.deterministic:
        return "a move would change the order of sums, which --deterministic forbids"
    if settings.parallel.record_expert_load is not None:
        return "--record-expert-load counts each rank's load under one placement"
    return None


def _rebalancer(settings: Settings, meshes: Meshes, rank: int) -> Rebalancer | None:
    if not settings.parallel.enable_eplb:
        return None
    if reason := _why_experts_stay(settings, meshes.expert.size):
        if rank == 0:
            log.warning("--enable-eplb changes nothing, since %s.", reason)
        return None
    transport = dist.new_group(timeout=timedelta(seconds=settings.supervisor.startup_timeout))
    background = replace(meshes.expert, transport=transport, peers=None)
    # NCCL connects ranks on first use, and its buffers must be taken before the cache is sized.
    background.all_to_all(torch.zeros(background.size, device=meshes.device))()
    return Rebalancer(settings.parallel.eplb_config, meshes.expert, background, meshes.tensor.size)


def _recorder(parallel: ParallelSettings, rank: int) -> Recorder | None:
    """The ranks of a tensor group see the same tokens, so only the first records them."""
    replica, follower = divmod(rank, parallel.tensor_parallel_size)
    if follower or parallel.record_expert_load is None:
        return None
    folder = Path(parallel.record_expert_load)
    return Recorder(folder, replica, parallel.data_parallel_size, parallel.record_expert_steps)


def _claim_device(wanted: str, local_rank: int, local_ranks: int) -> tuple[torch.device, int]:
    """This rank's device, and how many ranks use it."""
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(usable_cores(torch.get_num_threads()) // local_ranks, 1))
        return torch.device("cpu"), local_ranks
    if not torch.cuda.is_available():
        raise StartupError("--device cuda was given, but torch finds no GPU.")
    gpus = torch.cuda.device_count()
    index = local_rank % gpus
    torch.cuda.set_device(index)
    if local_rank == 0 and local_ranks > gpus:
        log.warning("%d ranks share %d GPUs, which is slow and only good for testing.", local_ranks, gpus)
    return torch.device("cuda", index), len(range(index, local_ranks, gpus))


def usable_cores(cores: int, quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """torch ignores a container's quota, and threads past it spend the quota waiting for each other."""
    try:
        quota, period = map(int, quota_file.read_text().split())
    except (OSError, ValueError):  # no such group, or the word "max"
        return cores
    return min(cores, quota // period)


def _join(meshes: Meshes, settings: Settings, rank: int, shares_experts: bool) -> Meshes:
    parallel, tensor_size = settings.parallel, settings.parallel.tensor_parallel_size
    size, local_ranks = (
        parallel.world_size if shares_experts else tensor_size,
        parallel.world_size // parallel.nnodes,
    )
    store = meet(parallel, rank, settings.supervisor.join_timeout)
    nccl = _each_has_own_gpu(store, rank, parallel.world_size, meshes.device)
    if nccl and size > local_ranks and rank % local_ranks == 0 and (reason := why_nccl_uses_tcp(os.environ)):
        log.warning("NCCL will use TCP between nodes, which is many times slower than RDMA: %s.", reason)
    # The supervisor's watchdog catches stalls. A collective may have to wait out another rank's loading.
    timeout = timedelta(seconds=settings.supervisor.startup_timeout)
    # Registering a graph's buffers can deadlock ranks whose memory pools differ.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=dist.PrefixStore(f"replica {rank // size}", store),
        rank=rank % size,
        world_size=size,
        timeout=timeout,
        device_id=meshes.device if nccl else None,
    )
    everyone = Group(rank % size, size, dist.group.WORLD, not nccl, settings.runner.deterministic)
    on_host = dist.new_group(backend="gloo", timeout=timeout) if nccl else everyone.transport
    meshes = replace(
        meshes,
        tensor=_subgroup(everyone, _grid(size, tensor_size), timeout),
        expert=everyone if shares_experts else Group(),
        host=replace(everyone, transport=on_host, through_host=True),
    )
    if shares_experts and 1 < local_ranks < size:
        nodes = _grid(size, local_ranks)
        hops = _subgroup(everyone, nodes.T, timeout), _subgroup(everyone, nodes, timeout)
        meshes = replace(meshes, across_and_within_nodes=hops)
    return meshes


def _link(meshes: Meshes, settings: Settings, local_ranks: int) -> Meshes:
    """Offers peer memory to the groups that lie within a node."""
    tensor, hops = meshes.tensor, meshes.across_and_within_nodes
    node, nodes = (hops[1], hops[0].size) if hops else (meshes.expert, 1)
    dispatches = meshes.dispatch == "auto" and node.size <= local_ranks
    step = settings.scheduler.max_num_batched_tokens
    links = Links(settings.supervisor, node if dispatches else None, step and nodes * -(-step // tensor.size))
    if hops and dispatches and meshes.exchanges_tokens:
        links.share_faults(hops[0], meshes.device)
    if tensor.size > 1 and local_ranks % tensor.size == 0:
        tensor = replace(tensor, peers=links.all_reduce(tensor, Target.detect(meshes.device)))
    return replace(meshes, tensor=tensor, links=links)


def _each_has_own_gpu(store: dist.Store, rank: int, ranks: int, device: torch.device) -> bool:
    """NCCL refuses two ranks on one GPU, and all ranks must use the same transport."""
    store.set(
        f"gpu/{rank}", str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "none"
    )
    return len({store.get(f"gpu/{other}") for other in range(ranks)} - {b"none"}) == ranks


def _grid(ranks: int, width: int) -> Tensor:
    return torch.arange(ranks).view(-1, width)


def _subgroup(everyone: Group, grid: Tensor, timeout: timedelta) -> Group:
    """The row of a grid of ranks that this one is in."""
    if grid.shape[1] == 1:
        return Group()
    if len(grid) == 1:
        return everyone
    transport, _ = dist.new_subgroups_by_enumeration(grid.tolist(), timeout=timeout)
    return replace(everyone, rank=dist.get_rank(transport), size=grid.shape[1], transport=transport)
