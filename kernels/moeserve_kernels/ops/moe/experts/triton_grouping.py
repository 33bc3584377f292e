# mypy: allow-untyped-defs
"""The two ends of the experts: sorting [tokens, top_k] ids by expert, and each token's weighted sum.

The sort is bound by latency. The sum reads [tokens * top_k, hidden_size] results once, and is bound by those
bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import ExpertGroups
from moeserve_kernels.ops.moe.routing.reference import Routing
from moeserve_kernels.runtime.triton_common import pdl_trigger, pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

COMBINED_CHANNELS = 256


@triton.jit(do_not_specialize=["topk_ids", "tokens"])
def _group(
    topk_ids, tokens, counts, members, TOP_K: tl.constexpr, DEPTH: tl.constexpr, THREADS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Each CTA scans every id for its own expert, so nothing is zeroed first and nothing is atomic.

    A thread lists its DEPTH ids together, which leaves one running sum across the CTA for all of them.
    """
    pdl_wait(PDL)
    expert = tl.program_id(0)
    own_members = members + expert * tokens
    count = 0
    for first in range(0, tokens * TOP_K, DEPTH * THREADS):
        rows = first + tl.arange(0, THREADS)
        mine = tl.zeros((THREADS,), tl.int32)  # a bit for each id
        found = tl.zeros((THREADS,), tl.int32)
        for i in tl.static_range(DEPTH):
            same = tl.load(topk_ids + rows + i * THREADS, rows < tokens * TOP_K - i * THREADS, -1) == expert
            mine |= same.to(tl.int32) << i
            found += same.to(tl.int32)
        slots = count + tl.cumsum(found) - found
        count += tl.sum(found)
        for nth in range(tl.max(found)):
            lowest = ((mine & -mine).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
            tl.store(own_members + slots + nth, rows + lowest * THREADS, mine != 0)
            mine &= mine - 1
    tl.store(counts + expert, count)


@triton.jit
def _combine(
    results, topk_ids, weights, shared, output, CHANNELS: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_trigger(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))[:, None]
    rows = token * TOP_K + ranks
    routed = tl.load(topk_ids + rows, ranks < TOP_K, -1) >= 0  # the routing is older than both GEMMs
    shares = tl.load(weights + rows, routed, 0.0)
    pdl_wait(PDL)
    parts = tl.load(results + rows * CHANNELS + columns[None, :], inside[None, :] & routed, 0.0)
    total = tl.sum(parts.to(tl.float32) * shares, axis=0)
    if shared is not None:
        total += tl.load(shared + token * CHANNELS + columns, inside).to(tl.float32)
    tl.store(output + token * CHANNELS + columns, total, inside)


def group_by_expert(groups: ExpertGroups, experts: int, target: Target) -> ExpertGroups:
    topk_ids = groups.experts
    tokens, top_k = topk_ids.shape
    counts, members = topk_ids.new_empty(experts), topk_ids.new_empty(experts, tokens)
    depth, threads = (8, 256) if bucket(tokens) <= 256 else (32, 512)
    launch(
        _group, (experts,), target, topk_ids, tokens, counts, members, top_k, depth, threads,
        num_warps=threads // 32,
    )  # fmt: skip
    return groups._replace(counts=counts, members=members)


def combine(results: Tensor, routing: Routing, shared: Tensor | None, target: Target) -> Tensor:
    """Must follow the GEMMs that made `results`. A token's sum does not depend on the batch."""
    (tokens, top_k), channels = routing.experts.shape, results.shape[1]
    output = torch.empty(tokens, channels, dtype=results.dtype, device=results.device)
    launch(
        _combine, (tokens, triton.cdiv(channels, COMBINED_CHANNELS)), target,
        results, *routing, shared, output, channels, top_k, COMBINED_CHANNELS, num_warps=1,
    )  # fmt: skip
    return output
