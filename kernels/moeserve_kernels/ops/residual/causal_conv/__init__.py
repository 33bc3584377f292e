"""The causal convolution that follows Qwen4's n-gram lookup."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.residual.causal_conv.reference import (
    CausalConv,
    CausalConvSpec,
    convolve,
    ring_size,
)
from moeserve_kernels.ops.residual.causal_conv.triton_conv import TritonCausalConv

__all__ = ["CAUSAL_CONV", "CausalConv", "CausalConvSpec", "convolve", "ring_size"]


def _describe(spec: CausalConvSpec) -> str:
    return "x".join(map(str, spec.weight.shape)) + f", dilation {spec.dilation}"


def _probe(conv: CausalConv, spec: CausalConvSpec) -> list[Tensor]:
    target, (taps, channels) = conv.target, spec.weight.shape
    pages = ScatteredPages((40, 8), 16, target.device)
    steps = (
        pages.batch(chunks=[(1, 0, 21), (2, 0, 2)]),
        pages.batch([(2, 3), (0, 0)], [(1, 21, 25), (0, 0, 3)]),
        pages.batch([(1, 26), (2, 4)]),
    )
    rows = ring_size(taps, spec.drafts, spec.dilation)
    rings = torch.full((3, rows, channels), torch.nan, dtype=target.dtype, device=target.device)
    results = []
    for seed, step in enumerate(steps):
        total, skip, x = (
            probe_rows(target, len(step.positions), channels, seed=3 * seed + i) for i in range(3)
        )
        conv(total, skip, x, rings, Runs.of(step))
        results.append(total.float())
    return results


CAUSAL_CONV = Operation("causal conv", (TritonCausalConv,), CausalConv, _describe, _probe)
