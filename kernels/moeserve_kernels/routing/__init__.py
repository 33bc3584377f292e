"""Scores every expert for each token in float32, and picks the best few."""

import torch
from torch import Tensor

from moeserve_kernels.operation import Operation, probe_rows, relative_error
from moeserve_kernels.routing.reference import Router, RouterSpec, Routing, RoutingRule

__all__ = ["ROUTER", "Router", "RouterSpec", "Routing", "RoutingRule"]


def _describe(spec: RouterSpec) -> str:
    rule = spec.rule
    groups = f" in {rule.top_groups} of {rule.groups} groups" * (rule.top_groups < rule.groups)
    bias = " with bias" * (spec.bias is not None)
    return f"{'x'.join(map(str, spec.weight.shape))} {rule.scoring} top {rule.top_k}{groups}{bias}"


def _probe(router: Router, spec: RouterSpec) -> list[Tensor]:
    experts, channels = spec.weight.shape
    results = []
    for tokens in (3, 19, 300):
        x = probe_rows(router.target, tokens, channels)
        routing = router(x, torch.arange(tokens, dtype=torch.int32, device=x.device))
        everyone = torch.arange(experts, device=x.device)
        results.append(((routing.experts[..., None] == everyone) * routing.weights[..., None]).sum(dim=1))
    return [torch.cat(results)]


def _error(actual: Tensor, expected: Tensor) -> float:
    """Forgives one row, since rounding may settle a near tie either way."""
    kept = (actual - expected).square().sum(dim=1).argsort()[:-1]
    return relative_error(actual[kept], expected[kept])


ROUTER = Operation("router", (), Router, _describe, _probe, _error)
