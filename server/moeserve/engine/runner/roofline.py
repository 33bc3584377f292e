"""The memory roofline of a step: the bytes it must read, at the device's bandwidth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import pairwise

import torch
from torch import Tensor

from moeserve.layers.caches import PagedPool, Pool, SlotPool, entry_bytes
from moeserve.scheduler.plan import StepPlan
from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.moe.experts import EXPERTS
from moeserve_kernels.ops.moe.few_tokens import FEW_TOKEN_EXPERTS
from moeserve_kernels.ops.moe.persistent import PERSISTENT_MOE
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
        elif operation not in (PERSISTENT_MOE, FEW_TOKEN_EXPERTS):  # they read the weights of other kernels
            self.dense_bytes += _weigh(spec)
        if isinstance(spec, RouterSpec) and not self.routed_share:  # a draft head's may differ
            self.routed_share = spec.rule.top_k / len(spec.weight)
        return super().build(operation, spec)


def _weigh(part: object) -> int:
    if isinstance(part, Tensor):
        return part.nbytes
    if is_dataclass(part) and not isinstance(part, Rope):
        return sum(_weigh(getattr(part, field.name)) for field in fields(part))
    return 0


class Roofline:
    def __init__(
        self, weights: WeighingSelector, pools: Sequence[Pool], page_size: int, sharing_groups: int,
        bandwidth: float,
    ) -> None:  # fmt: skip
        """`sharing_groups` send tokens to this rank's experts. `bandwidth` is in bytes a second, or 0."""
        self._weights, self._sharing_groups, self._bandwidth = weights, sharing_groups, bandwidth
        self._slot_bytes = sum(entry_bytes(pool) for pool in pools if isinstance(pool, SlotPool))
        self._token_bytes: defaultdict[int | None, float] = defaultdict(float)  # by the tokens that are read
        for pool in pools:
            if isinstance(pool, PagedPool):
                self._token_bytes[pool.tokens_read] += entry_bytes(pool) / page_size

    def seconds(self, plan: StepPlan) -> float:
        """Routing is taken to be uniform, and other ranks to be as busy as this one."""
        if not self._bandwidth:
            return 0.0
        weights = self._weights
        touched = 1 - (1 - weights.routed_share) ** (plan.num_tokens * self._sharing_groups)
        read = weights.dense_bytes + touched * weights.expert_bytes
        read += self._slot_bytes * (len(plan.decode_slots) + len(plan.chunks))
        read += sum(size * _tokens_read(plan, limit) for limit, size in self._token_bytes.items())
        return read / self._bandwidth


def _tokens_read(plan: StepPlan, limit: int | None) -> int:
    """A lower bound: under sparse attention, all of a sequence's queries may share one top-k."""
    contexts = plan.decode_lengths + [chunk.start + chunk.length for chunk in plan.chunks]
    return sum(contexts) if limit is None else sum(min(context, limit) for context in contexts)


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
