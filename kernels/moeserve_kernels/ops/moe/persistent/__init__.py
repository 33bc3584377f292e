"""A whole mixture of experts in one launch, for few tokens: norm, router, top-k, experts and their sum."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.ops.moe.experts import EXPERTS
from moeserve_kernels.ops.moe.persistent.hopper_persistent import HopperPersistentMoe, tokens_served
from moeserve_kernels.ops.moe.persistent.reference import PersistentMoe, PersistentMoeSpec
from moeserve_kernels.ops.moe.routing import ROUTER
from moeserve_kernels.ops.residual.norm.reference import probe_norm

__all__ = ["PERSISTENT_MOE", "HopperPersistentMoe", "PersistentMoe", "PersistentMoeSpec"]


def _describe(spec: PersistentMoeSpec) -> str:
    shared = ", beside a shared one" * spec.beside_shared
    return f"{ROUTER.describe(spec.router.spec)}, {EXPERTS.describe(spec.experts_spec)}{shared}"


def _probe(moe: PersistentMoe, spec: PersistentMoeSpec) -> list[Tensor]:
    """The router makes its own choice only on plain rows. After a norm, rounding could change it."""
    target, route = moe.target, spec.router.spec
    experts, channels = route.weight.shape
    spread = torch.linspace(0, experts - 1, route.rule.top_k, device=target.device).round().int()
    results = []
    for tokens in range(1, 1 + tokens_served(spec)):
        x, live = (
            probe_rows(target, tokens, channels),
            torch.ones(tokens, dtype=torch.int32, device=target.device),
        )
        pending = probe_norm(target, x)
        results += [
            moe(x, live),
            moe(pending, live, spread.expand(tokens, -1), (x / 1024).clone),
            pending.new_residual,
        ]
    return [result.float() for result in results]


PERSISTENT_MOE = Operation("persistent-moe", (HopperPersistentMoe,), PersistentMoe, _describe, _probe)
