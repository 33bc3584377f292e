"""Routed experts: gather, gate and up, SwiGLU, down, and the weighted sum."""

import torch
from torch import Tensor

from moeserve_kernels.gemm import MlpSpec, describe_mlp
from moeserve_kernels.moe.reference import Experts
from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.routing import Routing

__all__ = ["EXPERTS", "Experts"]


def _probe(experts: Experts, spec: MlpSpec) -> list[Tensor]:
    count, _, channels = spec.gate.shape
    device = experts.target.device
    results = []
    for tokens in (1, 19):
        chosen = torch.tensor([[0, count - 1]] * tokens, dtype=torch.int32, device=device)
        routing = Routing(chosen, torch.full((tokens, 2), 0.5, device=device))
        results.append(experts(probe_rows(experts.target, tokens, channels), routing).float())
    return results


EXPERTS = Operation("experts", (), Experts, describe_mlp, _probe)
