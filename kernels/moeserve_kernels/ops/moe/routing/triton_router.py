# mypy: allow-untyped-defs
"""The portable router: a split-K GEMM for logits[tokens, experts], then a warp for each token's top-k.

Bound by latency. Top-k compares integer keys, so that each round is one warp reduction.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.core.buckets import BUCKETS
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm.triton_linear import TritonGemm
from moeserve_kernels.ops.moe.routing.reference import Router, RouterSpec, Routing
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch, triton_refusal

# The router is too narrow to fill the card with this few tokens, unless its inputs are split.
SPLIT_UP_TO_TOKENS = 1024
LOWEST = tl.constexpr(-(2**31))


@triton.jit
def _score(logits, inside, SCORING: tl.constexpr):
    if SCORING == "softmax":
        shifted = tl.where(inside, logits, -float("inf"))
        powers = tl.exp(shifted - tl.max(shifted))
        scores = powers / tl.sum(powers)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        small = tl.exp(-tl.abs(logits))
        # log(1 + x) loses small values of x, where its series is exact enough.
        tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logits, 0.0) + tail)
    return scores


@triton.jit
def _ordered(x):
    """Integers in the order of the floats. A warp finds their maximum in one instruction, NaN or not."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), LOWEST + 1)


@triton.jit
def _ranks(keys, COUNT: tl.constexpr):
    """0 for the largest key, up to COUNT - 1, and COUNT for the rest. Ties go to the lower index."""
    indices = tl.arange(0, keys.shape[0])
    ranks = tl.full(keys.shape, COUNT, tl.int32)
    for rank in tl.static_range(COUNT):
        best = indices == tl.min(tl.where(keys == tl.max(keys), indices, keys.shape[0]))
        ranks = tl.where(best, rank, ranks)
        keys = tl.where(best, LOWEST, keys)
    return ranks


@triton.jit
def _in_best_groups(merit, inside, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_TWO: tl.constexpr):
    WIDTH: tl.constexpr = merit.shape[0] // GROUPS
    grouped = tl.where(inside, merit, -float("inf")).reshape(GROUPS, WIDTH)
    score, first = tl.max(grouped, axis=1, return_indices=True)
    if TOP_TWO:
        score += tl.max(
            tl.where(tl.arange(0, WIDTH)[None, :] == first[:, None], -float("inf"), grouped), axis=1
        )
    kept = _ranks(_ordered(score), TOP_GROUPS) < TOP_GROUPS
    return inside & tl.broadcast_to(kept[:, None], (GROUPS, WIDTH)).reshape(merit.shape)


@triton.jit(do_not_specialize=["live", "given"])
def _choose(
    partial_logits, bias, live, given, chosen, weights, scale, EXPERTS: tl.constexpr, SPLITS: tl.constexpr,
    TOP_K: tl.constexpr, SCORING: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, TOP_TWO: tl.constexpr, LOGITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, tokens = tl.program_id(0), tl.num_programs(0)
    SHARED: tl.constexpr = LOGITS > EXPERTS
    chosen, weights = chosen + token * (TOP_K + SHARED), weights + token * (TOP_K + SHARED)
    # Each group is padded to a power of two.
    MEMBERS: tl.constexpr = EXPERTS // GROUPS
    WIDTH: tl.constexpr = triton.next_power_of_2(MEMBERS)
    lanes = tl.arange(0, GROUPS * WIDTH)
    experts = lanes if WIDTH == MEMBERS else lanes // WIDTH * MEMBERS + lanes % WIDTH
    inside = lanes % WIDTH < MEMBERS
    sway = 0.0 if bias is None else tl.load(bias + experts, inside, 0.0)
    pdl_wait(PDL)
    routed = tl.load(live + token) != 0
    logits = tl.zeros(lanes.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(partial_logits + (split * tokens + token) * LOGITS + experts, inside, 0.0)
    scores = _score(logits, inside, SCORING)

    if given is None:
        if TOP_GROUPS < GROUPS:
            inside = _in_best_groups(scores + sway, inside, GROUPS, TOP_GROUPS, TOP_TWO)
        ranks = _ranks(tl.where(inside, _ordered(scores + sway), LOWEST), TOP_K)
    else:
        ranks = tl.full(lanes.shape, TOP_K, tl.int32)
        for rank in tl.static_range(TOP_K):
            ranks = tl.where(inside & (experts == tl.load(given + token * TOP_K + rank)), rank, ranks)
            tl.store(chosen + rank, -1)  # stands if an expert is given twice
        tl.debug_barrier()
    taken = ranks < TOP_K
    if RENORMALIZE:
        scores /= tl.sum(tl.where(taken, scores, 0.0)) + 1e-20
    tl.store(chosen + ranks, tl.where(routed, experts, -1), taken)
    tl.store(weights + ranks, tl.where(routed, scores * scale, 0.0), taken)
    if SHARED:
        gate = tl.sum(tl.load(partial_logits + (tl.arange(0, SPLITS) * tokens + token) * LOGITS + EXPERTS))
        tl.store(chosen + TOP_K, tl.where(routed, EXPERTS, -1))
        tl.store(weights + TOP_K, tl.where(routed, tl.sigmoid(gate), 0.0))


class TritonRouter(TritonKernel[RouterSpec], Router):
    largest_probe = BUCKETS[-1]

    def __init__(self, spec: RouterSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.rows = spec.weight.to(target.dtype).contiguous()
        if spec.shared_gate is not None:  # padded, so that the logits' rows stay aligned
            self.rows = pad(torch.cat((self.rows, spec.shared_gate.to(target.dtype)[None])), (0, 0, 0, 15))
        self._logits = TritonGemm(DenseWeight(self.rows), target)
        steps = triton.cdiv(spec.weight.shape[1], self._logits.shape.block_k)
        self._splits = math.gcd(steps, 4 if target.deterministic else 16)

    @classmethod
    def refusal(cls, spec: RouterSpec, target: Target) -> str | None:
        groups = spec.rule.groups
        return "needs a power of two of groups" if groups & (groups - 1) else triton_refusal(target)

    def empty_routing(self, tokens: int) -> Routing:
        shape, device = (tokens, self.spec.width), self.target.device
        return Routing(
            torch.empty(shape, dtype=torch.int32, device=device), torch.empty(shape, device=device)
        )

    def __call__(self, x: Tensor, live: Tensor, chosen: Tensor | None = None) -> Routing:
        rule, tokens = self.spec.rule, len(x)
        splits = self._splits if tokens <= SPLIT_UP_TO_TOKENS or self.target.deterministic else 1
        routing = self.empty_routing(tokens)
        launch(
            _choose, (tokens,), self.target,
            self._logits.partial_sums(x, splits), self.spec.bias, live, chosen, *routing, float(rule.scale),
            len(self.spec.weight), splits, rule.top_k, rule.scoring, rule.renormalize, rule.groups,
            rule.top_groups, rule.group_score == "top2", len(self.rows), num_warps=1,
        )  # fmt: skip
        return routing
