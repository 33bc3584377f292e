"""Routed experts and a gated shared one together, for the few tokens of one request and its drafts."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.gemm import describe_mlp
from moeserve_kernels.ops.moe.experts import EXPERTS
from moeserve_kernels.ops.moe.few_tokens.hopper_few_tokens import MOST_TOKENS, HopperFewTokenExperts
from moeserve_kernels.ops.moe.few_tokens.reference import FewTokenExperts, FewTokenExpertsSpec
from moeserve_kernels.ops.moe.routing import Routing

__all__ = ["FEW_TOKEN_EXPERTS", "FewTokenExperts", "FewTokenExpertsSpec", "HopperFewTokenExperts"]


def _describe(spec: FewTokenExpertsSpec) -> str:
    return f"{EXPERTS.describe(spec.experts_spec)}, and a shared {describe_mlp(spec.shared)}"


def _probe(experts: FewTokenExperts, spec: FewTokenExpertsSpec) -> list[Tensor]:
    """The tokens share most of their experts, which span the first to the last. One id goes nowhere."""
    target, top_k = experts.target, spec.experts_spec.top_k
    count, _, channels = spec.experts_spec.gate.shape
    sample = torch.linspace(0, count - 1, min(count, top_k + 2)).round().int().tolist()
    sample += [-1] * (top_k + 3 - len(sample))
    results = []
    for tokens in 1, MOST_TOKENS:
        x = probe_rows(target, tokens, channels)
        ids = [[sample[(i - row) % len(sample)] for i in range(top_k)] for row in range(tokens)]
        weights = probe_rows(target, tokens, top_k, seed=1).float().sigmoid() / top_k
        results.append(experts(x, Routing(torch.tensor(ids, dtype=torch.int32, device=x.device), weights)))
    return [result.float() for result in results]


FEW_TOKEN_EXPERTS = Operation(
    "few-token-experts", (HopperFewTokenExperts,), FewTokenExperts, _describe, _probe
)
