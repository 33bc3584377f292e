"""`moeserve bench links`: checks and times the exchanges between this node's GPUs, at DeepSeek-V3's sizes."""

import argparse
import math
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial

import torch

from moeserve.config import ParallelSettings, Settings, SupervisorSettings
from moeserve.engine.runner.graphs import Graph, capturing
from moeserve.errors import StartupError
from moeserve.parallel.dispatch import Stage
from moeserve.parallel.group import Group
from moeserve.parallel.link_checks import random_tokens
from moeserve.parallel.link_speeds import dispatch_is_faster, most_bytes_to_sum
from moeserve.parallel.links import Links
from moeserve.parallel.mesh import Meshes
from moeserve.parallel.network import LOOPBACK
from moeserve.parallel.startup import build_meshes
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format
from moeserve_kernels.ops.moe.dispatch import PERMUTE, PermuteSpec
from moeserve_kernels.ops.moe.experts.triton_grouping import combine
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll
from moeserve_kernels.ops.peer.window import MOST_RANKS
from moeserve_kernels.ops.residual.norm import NORM, NormSpec

CHANNELS, EXPERTS, TOP_K, VOCABULARY = 7168, 256, 8, 129280
TOKENS = (1, 32, 128, 512, 2048)
IN_A_GRAPH, REPLAYS = 10, 30
DEADLINE_SECONDS = 120
SITE = "the benchmark"

Work = Callable[[], object]
Case = tuple[str, int, Work | None, Work]  # its name and tokens, then by peer memory and by NCCL


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve bench links",
        description="Check the exchanges through peer memory against NCCL's, and time both.",
    )
    choices = range(2, MOST_RANKS + 1)
    parser.add_argument("--ranks", type=int, choices=choices, help="by default, one on each GPU")
    ranks, gpus = parser.parse_args(argv).ranks, torch.cuda.device_count()
    if gpus < (1 if ranks else 2):
        raise StartupError(f"`bench links` needs two GPUs or more, and torch finds {gpus}.")
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    ranks = ranks or min(gpus, MOST_RANKS)
    command = [sys.executable, "-P", "-m", __name__, str(ranks), str(port)]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        exits = {pool.submit(process.wait): rank for rank, process in enumerate(processes)}
        try:
            for ended in as_completed(exits):
                if status := ended.result():
                    raise StartupError(f"Rank {exits[ended]} ended with status {status}.")
        finally:
            for process in processes:
                process.kill()  # the others would wait for a lost rank until their deadline
    return 0


def _run_rank(ranks: int, port: int, rank: int) -> None:
    parallel = ParallelSettings(
        tensor_parallel_size=ranks,
        enable_expert_parallel=True,
        master_port=port,
        disable_custom_all_reduce=True,
    )
    deadlines = SupervisorSettings(join_timeout=DEADLINE_SECONDS, startup_timeout=DEADLINE_SECONDS)
    meshes = build_meshes(Settings(parallel=parallel, supervisor=deadlines), rank)
    group, target, shared = meshes.tensor, Target.detect(meshes.device), meshes.tensor.through_host
    links, selector = Links(deadlines, group, max(TOKENS), races=False), Selector(target)
    sums, tokens = links.all_reduce(group, target), links.all_to_all(target, TOP_K, CHANNELS, Fp8Format())
    say = partial(print, flush=True) if rank == 0 else lambda _: None
    cases = [*_sums(sums, group, selector), *_dispatches(tokens, group, selector)]
    card, nccl = torch.cuda.get_device_name(), ".".join(map(str, torch.cuda.nccl.version()))
    say(f"{meshes.tensor.size} ranks on {card}, with torch {torch.__version__} and NCCL {nccl}.")
    if shared:
        say("Ranks share a GPU, so gloo stands in for NCCL and the times say nothing of a link.")
    say("\n| Exchange | Tokens on a rank | Peer memory, µs | NCCL, µs |\n|---|--:|--:|--:|")
    for name, count, by_peers, by_nccl in cases:
        times = (
            f"{_microseconds(meshes, work):,.1f}" if work else ""
            for work in (by_peers, None if shared else by_nccl)
        )
        say(f"| {name} | {count} | {' | '.join(times)} |")
    if sums and tokens and not shared:
        most = most_bytes_to_sum(sums, group, target)
        summed = "every sum" if most == math.inf else f"sums of up to {most / 2**20:.2f} MiB"
        dispatch = "and" if dispatch_is_faster(tokens, group, target) else "but not"
        say(f"\nStart-up would take peer memory for {summed}, {dispatch} for dispatch.")
    faults = links.faults()
    torch.cuda.synchronize()
    faults.check()
    meshes.minimum(0)  # no rank leaves while another may still store into its memory
    torch.distributed.destroy_process_group()
    if links.fallbacks:
        raise StartupError(
            " ".join(f"{name} would take NCCL: {why}." for name, why in links.fallbacks.items())
        )
    say("\nEvery result that was compared matched, and so did every packet's checksum.")


def _sums(peers: PeerAllReduce | None, nccl: Group, selector: Selector) -> Iterator[Case]:
    target = selector.target
    norm = selector.build(NORM, NormSpec(torch.ones(CHANNELS, device=target.device), 1e-6, Fp8Format()))

    def apart(x: torch.Tensor, residual: torch.Tensor) -> None:
        norm.after_adding(nccl.all_reduce(x), residual)

    for tokens in TOKENS:
        x, residual = probe_rows(target, 2, tokens, CHANNELS)
        fused = partial(peers.add_and_norm, x, residual, norm, 1.0, SITE) if peers else None
        yield "All-reduce and norm", tokens, fused, partial(apart, x, residual)
    for tokens in TOKENS[:2]:
        logits = probe_rows(target, tokens, VOCABULARY // nccl.size // 128 * 128).float()
        gather = partial(peers.all_gather, logits, SITE) if peers else None
        yield "All-gather of logits", tokens, gather, partial(nccl.all_gather, logits)


def _dispatches(peers: PeerAllToAll | None, group: Group, selector: Selector) -> Iterator[Case]:
    """Both include the weighted sum of the experts' results. NCCL sends room for every token."""
    target = selector.target
    spec = PermuteSpec(group.size, EXPERTS // group.size, TOP_K, CHANNELS, Fp8Format())
    stage = Stage(group, selector.build(PERMUTE, spec))
    results = probe_rows(target, 1, TOP_K, CHANNELS).repeat(group.size * max(TOKENS), 1, 1)

    def by_peers(peers: PeerAllToAll, x: Activations, routing: Routing, tokens: int) -> None:
        sent = peers.send(x, routing, spec.places_per_rank, tokens, SITE)
        peers.reply(sent, results[: group.size * tokens], peers.receive(sent)[1])
        peers.combine(sent, results.new_empty(tokens, CHANNELS))

    def by_nccl(x: Activations, routing: Routing, tokens: int) -> None:
        trip = stage.send(x, routing, tokens)
        _, local = stage.permute.unpack(trip.arrival())
        trip.reply(combine(results.flatten(0, 1), local, None, target))(None)

    for tokens in TOKENS:
        batch = *random_tokens(spec, tokens, group.rank, target), tokens
        by_peer_memory = partial(by_peers, peers, *batch) if peers else None
        yield "Dispatch and combine", tokens, by_peer_memory, partial(by_nccl, *batch)


def _microseconds(meshes: Meshes, work: Work) -> float:
    """The mean over many exchanges in a row, in a CUDA graph."""
    in_a_graph, replays = (2, 2) if meshes.tensor.through_host else (IN_A_GRAPH, REPLAYS)
    with capturing() as pool:
        work()
        graph = Graph(lambda: [work() for _ in range(in_a_graph)], pool)
    graph()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(replays):
        graph()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / (in_a_graph * replays) * 1e6


if __name__ == "__main__":
    try:
        _run_rank(*map(int, sys.argv[1:]))
    except StartupError as error:
        sys.exit(str(error))
