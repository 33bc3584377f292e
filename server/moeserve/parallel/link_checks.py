"""Compares exchanges through peer memory with NCCL's, on the links that will serve.

Each check first runs all its exchanges back to back, since a collective between two would hide a race.
"""

import torch
from torch import Tensor

from moeserve.parallel.group import Group
from moeserve_kernels.core.operation import probe_rows, relative_error
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, as_seen, in_format, plain
from moeserve_kernels.ops.moe.dispatch import Permute, PermuteSpec
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.peer.all_reduce import PeerAllReduce
from moeserve_kernels.ops.peer.all_to_all import PeerAllToAll, TokenLayout
from moeserve_kernels.ops.residual.norm import Norm, NormSpec

TOKENS = (1, 1, 2, 7, 1, 32, 3, 130) * 3
CHANNELS = 7168
PLACES_PER_RANK = 32
SITE = "the start-up check"
# Only the order of the norm's sum differs, which moves few values, and those by one step of BF16.
NORM_ERROR = 2**-9


def all_reduce_agrees(peers: PeerAllReduce, group: Group, target: Target) -> bool:
    sizes = [min(tokens, peers.rows) for tokens in (*TOKENS, peers.rows)]
    parts = [probe_rows(target, n, CHANNELS, seed=i * group.size + group.rank) for i, n in enumerate(sizes)]
    norm = Norm(NormSpec(probe_rows(target, CHANNELS).float(), 1e-6, Fp8Format()), target)
    results = []
    for x in parts:
        residual = torch.ones_like(x)
        normed = peers.add_and_norm(x.clone(), residual, norm, 1.0, SITE)
        results.append((peers.all_gather(x, SITE), peers.all_reduce(x.clone(), SITE), residual, normed))
    agrees = True
    for x, (gathered, total, residual, normed) in zip(parts, results, strict=True):
        first, *rest = expected = group.all_gather(x)
        summed, stream = sum(rest, first.float()).to(x.dtype), torch.ones_like(x)
        error = relative_error(plain(normed), plain(norm.after_adding(summed, stream)).float())
        quantized = as_seen(in_format(plain(normed), norm.output_format))
        pairs = (gathered, expected), (total, summed), (residual, stream), (as_seen(normed), quantized)
        agrees &= error < NORM_ERROR and all(torch.equal(*pair) for pair in pairs)
    return agrees


def all_to_all_agrees(peers: PeerAllToAll, group: Group, target: Target) -> bool:
    layout, exchanges = peers.layout, []
    permute = Permute(permute_spec(layout), target)
    capacities = [min(tokens, layout.rows) for tokens in TOKENS]
    batches = [
        random_tokens(
            permute.spec, capacity * ((i + group.rank) % 3) // 2, i * group.size + group.rank, target
        )
        for i, capacity in enumerate(capacities)
    ]
    for capacity, (x, routing) in zip(capacities, batches, strict=True):
        sent = peers.send(x, routing, PLACES_PER_RANK, capacity, SITE)
        rows, local = peers.receive(sent)
        peers.reply(sent, stand_in_experts(rows, local.experts), local)
        exchanges.append((local, peers.combine(sent, torch.empty_like(plain(x)), plain(x))))
    agrees = True
    for capacity, (x, routing), (local, output) in zip(capacities, batches, exchanges, strict=True):
        packets, slots, _ = permute.pack(x, routing, capacity)
        rows, expected = permute.unpack(group.all_to_all(packets)())
        combined = permute.combine(group.all_to_all(stand_in_replies(rows, expected))(), slots, plain(x))
        by_sender = (y.unflatten(0, (capacity, -1)).transpose(0, 1).flatten(0, 1) for y in local)
        agrees &= all(map(torch.equal, (*by_sender, output), (*expected, combined)))
    return agrees


def permute_spec(layout: TokenLayout) -> PermuteSpec:
    return PermuteSpec(layout.ranks, PLACES_PER_RANK, layout.top_k, layout.channels, layout.format)


def random_tokens(spec: PermuteSpec, tokens: int, seed: int, target: Target) -> tuple[Activations, Routing]:
    scores = probe_rows(target, tokens, spec.ranks * spec.places_per_rank, seed=seed).float()
    weights, places = scores.topk(spec.top_k)
    x = probe_rows(target, tokens, spec.channels, seed=seed)
    return in_format(x, spec.format), Routing(places.int(), weights)


def stand_in_experts(rows: Activations, topk_ids: Tensor) -> Tensor:
    """In place of `Experts.unweighted`: results that depend on all of their packet, and on nothing else."""
    return as_seen(rows).bfloat16()[:, None] * (topk_ids + 1).bfloat16()[..., None]


def stand_in_replies(rows: Activations, routing: Routing) -> Tensor:
    """Their weighted sum. The weights of `random_tokens` fit BF16, so the products are exact."""
    total = torch.zeros_like(as_seen(rows))
    for ids, weights in zip(*(y.split(1, dim=1) for y in routing), strict=True):
        total += stand_in_experts(rows, ids)[:, 0] * weights
    return total.bfloat16()
