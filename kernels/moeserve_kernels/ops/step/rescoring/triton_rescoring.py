# mypy: allow-untyped-defs
"""Rescoring in Triton. A CTA takes a few classes of one row of scores. Two rounds of loads bound it."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.step.rescoring.reference import CLASSES, Rescoring, RescoringSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

CLASSES_AT_ONCE, CHANNELS_AT_ONCE = 4, 512


class TritonRescoring(TritonKernel[RescoringSpec], Rescoring):
    def __call__(self, scores: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        tokens, channels = weight.shape
        depth = triton.next_power_of_2(triton.cdiv(tokens, CLASSES))
        launch(
            _rescore, (CLASSES // CLASSES_AT_ONCE, len(scores)), self.target, scores, hidden.contiguous(),
            weight, weight.stride(0), tokens, channels, CLASSES, depth, CLASSES_AT_ONCE, CHANNELS_AT_ONCE,
            num_warps=8,
        )  # fmt: skip
        return scores


@triton.jit
def _rescore(
    scores, hidden, weight, stride, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, CLASSES: tl.constexpr,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, classes = tl.program_id(1).to(tl.int64), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    members = tl.arange(0, DEPTH)[:, None] * CLASSES + classes[None, :]
    scores += row * TOKENS
    pdl_wait(PDL)
    best = tl.argmax(tl.load(scores + members, members < TOKENS, -float("inf")), 0) * CLASSES + classes
    rows = weight + tl.minimum(best, TOKENS - 1).to(tl.int64)[:, None] * stride
    sums = tl.zeros((WIDTH, BLOCK), tl.float32)
    for first in tl.static_range(0, CHANNELS, BLOCK):
        channels = first + tl.arange(0, BLOCK)[None, :]
        x = tl.load(hidden + row * CHANNELS + channels, channels < CHANNELS, 0.0)
        sums += tl.load(rows + channels, channels < CHANNELS, 0.0).to(tl.float32) * x.to(tl.float32)
    tl.store(scores + best, tl.sum(sums, 1), best < TOKENS)
