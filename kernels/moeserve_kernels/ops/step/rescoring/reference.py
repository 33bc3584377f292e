"""Rescoring in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.core.operation import Kernel

# A token's class is its id modulo this. Frequent tokens have neighbouring ids, and so seldom share one.
CLASSES = 256


@dataclass(frozen=True)
class RescoringSpec:
    tokens: int
    channels: int


class Rescoring(Kernel[RescoringSpec]):
    capturable = True

    def __call__(self, scores: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
        """`scores` is a rough float32 hidden @ weight.T. The best of each class becomes exact, in place."""
        tokens = len(weight)
        by_class = pad(scores, (0, -tokens % CLASSES), value=-torch.inf).unflatten(1, (-1, CLASSES))
        best = (by_class.argmax(dim=1) * CLASSES + torch.arange(CLASSES, device=scores.device))[:, :tokens]
        return scores.scatter_(1, best, (weight[best].float() * hidden[:, None].float()).sum(dim=2))
