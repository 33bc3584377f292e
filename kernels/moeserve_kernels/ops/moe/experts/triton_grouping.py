# mypy: allow-untyped-defs
"""The two ends of the experts: sorting [tokens, top_k] ids by expert, and each token's weighted sum.

The sort is bound by latency. The sum reads [tokens * top_k, hidden_size] results once, and is bound by those
bytes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import ExpertGroups
from moeserve_kernels.ops.moe.routing.reference import Routing
from moeserve_kernels.runtime.triton_common import pdl_trigger, pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

SCANNED_TOKENS = 1024
COMBINED_CHANNELS = 256


@triton.jit(do_not_specialize=["tokens"])
def _group(topk_ids, tokens, counts, members, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """Each CTA scans every id for its own expert, so nothing is zeroed first and nothing is atomic."""
    pdl_wait(PDL)
    expert = tl.program_id(0)
    ranks = tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    count = 0
    for first in range(0, tokens, BLOCK):
        token = first + tl.arange(0, BLOCK)[:, None]
        rows = token * TOP_K + ranks
        mine = tl.load(topk_ids + rows, (token < tokens) & (ranks < TOP_K), -1) == expert
        row = tl.max(tl.where(mine, rows, -1), axis=1)
        found = (row >= 0).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(found) - 1, row, row >= 0)
        count += tl.sum(found)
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
    launch(_group, (experts,), target, topk_ids, tokens, counts, members, top_k, SCANNED_TOKENS, num_warps=8)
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
