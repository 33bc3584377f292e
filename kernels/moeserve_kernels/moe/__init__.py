"""Routed experts: gather, gate and up, SwiGLU, down, and the weighted sum."""

import torch
from torch import Tensor

from moeserve_kernels.gemm import describe_mlp
from moeserve_kernels.moe.fused import NativeFp4Experts, TritonExperts
from moeserve_kernels.moe.reference import Experts, ExpertsSpec
from moeserve_kernels.operation import DISTINCT_ROWS, Operation, probe_buckets, probe_rows
from moeserve_kernels.routing import Routing

__all__ = ["EXPERTS", "Experts", "ExpertsSpec"]


def _describe(spec: ExpertsSpec) -> str:
    return f"{describe_mlp(spec)} top {spec.top_k}"


def _probe(experts: Experts, spec: ExpertsSpec) -> list[Tensor]:
    """A few experts from the first to the last, and one pick that goes nowhere."""
    count, _, channels = spec.gate.shape
    x = probe_rows(experts.target, DISTINCT_ROWS, channels)
    sample = torch.linspace(0, count - 1, min(count, spec.top_k + 1)).round().int().tolist()
    sample += [-1] * (spec.top_k + 2 - len(sample))
    picks = [
        [sample[(i - row - 1) % len(sample)] for i in range(spec.top_k)] for row in range(-DISTINCT_ROWS, 0)
    ]
    chosen = torch.tensor(picks, dtype=torch.int32, device=x.device)
    weights = probe_rows(experts.target, *chosen.shape, seed=1).float().sigmoid()
    experts(x, Routing(chosen, weights), shared=x)  # the variant that adds a shared expert compiles here
    return probe_buckets(experts, lambda rows: experts(x[rows], Routing(chosen[rows], weights[rows])))


EXPERTS = Operation("experts", (NativeFp4Experts, TritonExperts), Experts, _describe, _probe)
