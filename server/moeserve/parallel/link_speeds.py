"""Races peer memory against NCCL on the links that will serve. All ranks get the same verdict."""

import math
from collections.abc import Callable
from functools import partial

import torch

from moeserve.parallel.group import Group
from moeserve.parallel.link_checks import CHANNELS, PLACES_PER_RANK, SITE, permute_spec, random_tokens
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.moe.dispatch.reference import PacketLayout
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll

SUM_TOKENS = (1, 32, 128, 512, 2048)
DISPATCH_TOKENS = 64
CALLS, TRIALS = 8, 3
HEAD_START_CYCLES = 4_000_000  # about 2 ms, in which the host queues a trial's calls


def most_bytes_to_sum(peers: PeerAllReduce, group: Group, target: Target) -> float:
    """The size up to which peer memory is no slower."""
    most = 0
    for tokens in SUM_TOKENS:
        x = torch.zeros(tokens, CHANNELS, dtype=torch.bfloat16, device=target.device)
        if seconds(partial(peers.all_reduce, x, SITE), group) > seconds(partial(group.all_reduce, x), group):
            return most
        most = x.nbytes
    return math.inf


def dispatch_is_faster(peers: PeerAllToAll, group: Group, target: Target) -> bool:
    """For a step of decodes. NCCL is not charged for packing."""
    spec, tokens = permute_spec(peers.layout), min(DISPATCH_TOKENS, peers.layout.rows)
    x, routing = random_tokens(spec, tokens, group.rank, target)
    results = routing.weights.new_zeros(group.size * tokens, spec.top_k, spec.channels, dtype=torch.bfloat16)
    replies = results[:, 0].contiguous()
    packets = routing.experts.new_zeros(len(replies), PacketLayout.of(spec, target.dtype).total)

    def by_peers() -> None:
        sent = peers.send(x, routing, PLACES_PER_RANK, tokens, SITE)
        peers.reply(sent, results, peers.receive(sent)[1])
        peers.combine(sent, replies[:tokens])

    return seconds(by_peers, group) <= seconds(
        lambda: [group.all_to_all(y)() for y in (packets, replies)], group
    )


def seconds(exchange: Callable[[], object], group: Group) -> float:
    """On the GPU alone, as in a graph: the slowest rank's time in the best trial."""
    trials = []
    for _ in range(TRIALS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START_CYCLES)
        exchange()  # the ranks leave it together
        start.record()
        for _ in range(CALLS):
            exchange()
        end.record()
        end.synchronize()
        trials.append(start.elapsed_time(end) / 1000 / CALLS)
    return float(group.all_gather(torch.tensor(trials, device="cuda")).amax(dim=0).min())
