"""Launches router.cu for few tokens. More tokens take the Triton kernels."""

from typing import get_args

import torch
from torch import Tensor

from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.hopper_bf16 import BLOCK_K, Bf16Tile, aligned
from moeserve_kernels.ops.moe.routing.reference import RouterSpec, Routing, Scoring
from moeserve_kernels.ops.moe.routing.triton_router import TritonRouter
from moeserve_kernels.runtime.cuda.launch import cuda_refusal, shared_kernel

MOST_TOKENS = 32
LANES = 32
CHOOSING_WARPS = 4  # in a CTA, so that each has a scheduler to itself
MOST_SPLITS = 4
PREFETCHING_CTAS = 88


class CudaRouter(TritonRouter):
    """Two calls of one instance may not overlap, since they share its mailbox."""

    name = "cuda"

    def __init__(self, spec: RouterSpec, target: Target) -> None:
        super().__init__(spec, target)
        words = MOST_TOKENS * MOST_SPLITS * (-(-len(spec.weight) // LANES) + 1) * LANES
        self._mailboxes = torch.full((words,), -1, dtype=torch.int32, device=target.device)

    @classmethod
    def refusal(cls, spec: RouterSpec, target: Target) -> str | None:
        rule, experts = spec.rule, len(spec.weight)
        if spec.width > LANES or (rule.top_groups < rule.groups and (experts % LANES or LANES % rule.groups)):
            return "needs top-k and groups that fit a warp's lanes"
        if spec.weight.shape[1] % BLOCK_K:
            return f"needs inputs in multiples of {BLOCK_K}"
        if target.deterministic:
            return "orders its sums by the batch's size"
        return cuda_refusal(target) or super().refusal(spec, target)

    def tile(self, tokens: int) -> Bf16Tile:
        steps = self.rows.shape[1] // BLOCK_K
        splits = min(-(-steps // 8), MOST_SPLITS)
        in_flight = min(-(-steps // (8 * splits)), 4 if tokens <= 16 else 2)
        return Bf16Tile(-(-tokens // 8), 1, 1, 8, splits, in_flight)

    def __call__(self, x: Tensor, live: Tensor, chosen: Tensor | None = None) -> Routing:
        if not 0 < len(x) <= MOST_TOKENS:
            return super().__call__(x, live, chosen)
        spec, x, tile = self.spec, aligned(x.to(self.target.dtype)), self.tile(bucket(len(x)))
        given = None if chosen is None else chosen.int().contiguous()
        routing = self.empty_routing(len(x))
        ctas = -(-len(self.rows) // tile.block_n) * tile.splits + -(-len(x) // CHOOSING_WARPS)
        kernel = shared_kernel(
            "ops/moe/routing/router.cu", **tile.constants(gated=False), **top_k_constants(spec),
            N=len(self.rows), K=x.shape[1], CHOOSING_WARPS=CHOOSING_WARPS, CAPABILITY=self.target.capability,
        )  # fmt: skip
        blocks = self.likely_reads(len(x))
        prefetch = (None, 0, 0, 0) if blocks is None else (blocks, *blocks.shape, blocks.stride(0))
        kernel(
            (ctas + PREFETCHING_CTAS * (blocks is not None), 1), x, 2 * x.stride(0), len(x), self.rows,
            spec.bias, live, given, self._mailboxes, *routing, *prefetch,
        )  # fmt: skip
        return routing


def top_k_constants(spec: RouterSpec) -> dict[str, float]:
    """For top_k.cuh."""
    rule = spec.rule
    grouped = rule.top_groups < rule.groups
    return {
        "EXPERTS": len(spec.weight),
        "SHARED": spec.shared_gate is not None,
        "TOP_K": rule.top_k,
        "SCORING": get_args(Scoring).index(rule.scoring),
        "RENORMALIZE": rule.renormalize,
        "SCALE": float(rule.scale),
        "GROUPS": rule.groups if grouped else 1,
        "TOP_GROUPS": rule.top_groups if grouped else 1,
        "TOP_TWO": rule.group_score == "top2",
        "BIASED": spec.bias is not None,
    }
