"""The least time that a step could take: the bytes it must read, at the device's bandwidth."""

from dataclasses import dataclass, fields, is_dataclass
from itertools import pairwise

import torch
from torch import Tensor

from moeserve.scheduler.plan import StepPlan
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.experts import EXPERTS
from moeserve_kernels.ops.moe.routing import RouterSpec


@dataclass
class WeighingSelector(Selector):
    """Also adds up the weights that pass through it."""

    dense_bytes: int = 0
    expert_bytes: int = 0
    routed_share: float = 0.0  # of a layer's experts, for one token

    def build(self, operation: Operation[Spec, K], spec: Spec) -> K:
        if operation.name == EXPERTS.name:
            self.expert_bytes += _weigh(spec)
        else:
            self.dense_bytes += _weigh(spec)
        if isinstance(spec, RouterSpec):
            self.routed_share = spec.rule.top_k / len(spec.weight)
        return super().build(operation, spec)


def _weigh(part: object) -> int:
    if isinstance(part, Tensor):
        return part.nbytes
    if is_dataclass(part) and not isinstance(part, Rope):
        return sum(_weigh(getattr(part, field.name)) for field in fields(part))
    return 0


@dataclass(frozen=True)
class Roofline:
    weights: WeighingSelector
    token_bytes: float  # of the cache, for one position
    sharing_groups: int  # whose tokens reach this rank's experts
    bandwidth: float  # bytes a second; 0 if unknown

    def seconds(self, plan: StepPlan) -> float:
        """Routing is taken to be uniform, and other ranks to be as busy as this one."""
        if not self.bandwidth:
            return 0.0
        touched = 1 - (1 - self.weights.routed_share) ** (plan.num_tokens * self.sharing_groups)
        context = sum(plan.decode_lengths) + sum(chunk.start + chunk.length for chunk in plan.chunks)
        read = self.weights.dense_bytes + touched * self.weights.expert_bytes + context * self.token_bytes
        return read / self.bandwidth


def measure_bandwidth(device: torch.device) -> float:
    """Times copies that are far larger than any GPU's L2 cache."""
    if device.type != "cuda":
        return 0.0
    source, target = torch.empty(2, 2**28, dtype=torch.uint8, device=device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
    for mark in marks:
        target.copy_(source)
        mark.record()
    marks[-1].synchronize()
    milliseconds = min(start.elapsed_time(end) for start, end in pairwise(marks))
    return 2 * source.nbytes / (milliseconds / 1000)
