"""Expert routing in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]


@dataclass(frozen=True)
class RoutingRule:
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1  # experts come only from this many groups
    group_score: Literal["max", "top2"] = "top2"  # a group's best expert, or the sum of its best two


@dataclass(frozen=True)
class RouterSpec:
    weight: Tensor  # [experts, channels]
    rule: RoutingRule
    bias: Tensor | None = None  # float32; it sways the choice but not the weights
    # [channels]. It gives every token one more, last expert, whose weight is sigmoid(x . shared_gate).
    shared_gate: Tensor | None = None

    @property
    def width(self) -> int:
        """Of the routing."""
        return self.rule.top_k + (self.shared_gate is not None)


class Routing(NamedTuple):
    experts: Tensor  # [tokens, top_k] int32; -1 goes nowhere
    weights: Tensor  # [tokens, top_k] float32


class Router(Kernel[RouterSpec]):
    capturable = True

    def __init__(self, spec: RouterSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        # For a number of tokens, rows of bytes that will probably be read next. A kernel may prefetch them.
        self.likely_reads: Callable[[int], Tensor | None] = lambda _: None

    def __call__(self, x: Tensor, live: Tensor, chosen: Tensor | None = None) -> Routing:
        """Rows where the int32 `live` is 0 go nowhere. `chosen` [tokens, top_k] replaces the choice."""
        rule = self.spec.rule
        scores = _score(x.float() @ self.spec.weight.float().T, rule)
        if chosen is None:
            merit = scores if self.spec.bias is None else scores + self.spec.bias
            chosen = _within_best_groups(merit, rule).topk(rule.top_k).indices
        weights = scores.gather(1, chosen.long())
        if rule.renormalize:
            weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
        weights = weights * rule.scale
        if self.spec.shared_gate is not None:
            chosen = pad(chosen, (0, 1), value=len(self.spec.weight))
            weights = torch.cat(
                (weights, (x.float() @ self.spec.shared_gate.float()[:, None]).sigmoid()), dim=1
            )
        routed = live[:, None] != 0
        return Routing(torch.where(routed, chosen, -1).int(), torch.where(routed, weights, 0))


def _score(logits: Tensor, rule: RoutingRule) -> Tensor:
    if rule.scoring == "softmax":
        return logits.softmax(dim=1)
    return logits.sigmoid() if rule.scoring == "sigmoid" else softplus(logits).sqrt()


def _within_best_groups(merit: Tensor, rule: RoutingRule) -> Tensor:
    if rule.top_groups >= rule.groups:
        return merit
    grouped = merit.unflatten(1, (rule.groups, -1))
    group_merit = grouped.topk(2 if rule.group_score == "top2" else 1).values.sum(dim=2)
    kept = torch.zeros_like(group_merit, dtype=torch.bool)
    kept.scatter_(1, group_merit.topk(rule.top_groups).indices, True)
    return grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
