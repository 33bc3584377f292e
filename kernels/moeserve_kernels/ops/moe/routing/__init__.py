"""Scores every expert for each token in float32, and takes the top k."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import DISTINCT_ROWS, Operation, probe_buckets, probe_rows
from moeserve_kernels.ops.moe.routing.cuda_router import CudaRouter
from moeserve_kernels.ops.moe.routing.reference import Router, RouterSpec, Routing, RoutingRule
from moeserve_kernels.ops.moe.routing.triton_router import TritonRouter

__all__ = ["ROUTER", "Router", "RouterSpec", "Routing", "RoutingRule"]


def _describe(spec: RouterSpec) -> str:
    rule = spec.rule
    groups = f" in {rule.top_groups} of {rule.groups} groups" * (rule.top_groups < rule.groups)
    bias = " with bias" * (spec.bias is not None)
    shared = " and a shared expert" * (spec.shared_gate is not None)
    return f"{'x'.join(map(str, spec.weight.shape))} {rule.scoring} top {rule.top_k}{groups}{bias}{shared}"


def _probe(router: Router, spec: RouterSpec) -> list[Tensor]:
    experts, channels = spec.weight.shape
    x = probe_rows(router.target, DISTINCT_ROWS, channels)
    everyone = torch.arange(experts + 1, device=x.device)

    def weights_by_expert(rows: Tensor) -> Tensor:
        routing = router(x[rows], live=rows.int())
        return ((routing.experts[..., None] == everyone) * routing.weights[..., None]).sum(dim=1)

    return probe_buckets(router, weights_by_expert)


ROUTER = Operation("router", (CudaRouter, TritonRouter), Router, _describe, _probe)
