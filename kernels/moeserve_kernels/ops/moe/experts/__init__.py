"""Routed experts: gather, gate and up, SwiGLU, down, and the weighted sum."""

from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.core.operation import DISTINCT_ROWS, Operation, probe_buckets, probe_rows
from moeserve_kernels.formats.activations import Fp8Format, in_format
from moeserve_kernels.ops.gemm import describe_mlp
from moeserve_kernels.ops.moe.experts.cpu import CpuBf16Experts, CpuExperts
from moeserve_kernels.ops.moe.experts.fused import HopperExperts, NativeFp4Experts, TritonExperts
from moeserve_kernels.ops.moe.experts.reference import Experts, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.routing import Routing

__all__ = ["EXPERTS", "Experts", "ExpertsSpec", "Shared"]


def _describe(spec: ExpertsSpec) -> str:
    return f"{describe_mlp(spec)} top {spec.top_k}" + ", one shared" * spec.shared_last


def _probe(experts: Experts, spec: ExpertsSpec) -> list[Tensor]:
    """A few experts from the first to the last, and one id that goes nowhere."""
    count, _, channels = spec.gate.shape
    x = probe_rows(experts.target, DISTINCT_ROWS, channels)
    sample = torch.linspace(0, count - 1, min(count, spec.top_k + 1)).round().int().tolist()
    sample += [-1] * (spec.top_k + 2 - len(sample))
    ids = [
        [sample[(i - row - 1) % len(sample)] for i in range(spec.top_k)] for row in range(-DISTINCT_ROWS, 0)
    ]
    topk_ids = torch.tensor(ids, dtype=torch.int32, device=x.device)
    weights = probe_rows(experts.target, *topk_ids.shape, seed=1).float().sigmoid()

    def run(format: Fp8Format | None, shared: bool, rows: Tensor) -> Tensor:
        routing = Routing(topk_ids[rows], weights[rows])
        return experts(in_format(x[rows], format), routing, (lambda: x[rows] * 2**-10) if shared else None)

    quantized = probe_buckets(experts, partial(run, experts.input_format, False))
    return quantized + probe_buckets(experts, partial(run, None, True))


EXPERTS = Operation(
    "experts",
    (HopperExperts, NativeFp4Experts, TritonExperts, CpuBf16Experts, CpuExperts),
    Experts,
    _describe,
    _probe,
)
