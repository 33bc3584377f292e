"""Routed experts in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Activations, in_format
from moeserve_kernels.ops.gemm.reference import MlpSpec, input_format, mlp
from moeserve_kernels.ops.moe.routing import Routing

# Gives the shared expert's output. It is called last, so that expert may run beside the others until then.
Shared = Callable[[], Tensor]


@dataclass(frozen=True)
class ExpertsSpec(MlpSpec):
    top_k: int = 1  # the width of the routing that calls will bring
    live_share: float = 1.0  # of top-k ids, on average; the rest belong to other ranks
    shared_last: bool = False  # the last expert is a shared one, and the last id of every token
    movable: bool = False  # one expert may be replaced by another, through `weights_of`

    @property
    def routed_share(self) -> float:
        """Of top-k ids, those that name a local routed expert. Tiles are chosen for these."""
        return self.live_share * (self.top_k - self.shared_last) / self.top_k


class Experts(Kernel[ExpertsSpec]):
    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.input_format = input_format(spec.gate, target)

    def __call__(self, rows: Activations, routing: Routing, shared: Shared | None = None) -> Tensor:
        """Each row's weighted sum over its experts, plus `shared`. A row that goes nowhere adds zeros."""
        spec, rows = self.spec, in_format(rows, self.input_format)
        total = torch.zeros(len(routing.experts), spec.down.shape[1], device=self.target.device)
        for expert in routing.experts.unique().tolist():
            if expert >= 0:
                tokens, ranks = (routing.experts == expert).nonzero(as_tuple=True)
                one = MlpSpec(spec.gate[expert], spec.up[expert], spec.down[expert], spec.limit)
                output = mlp(_take(rows, tokens), one, self.target).to(self.target.dtype)
                total.index_add_(0, tokens, output * routing.weights[tokens, ranks, None])
        return (total if shared is None else total + shared()).to(self.target.dtype)

    def unweighted(self, rows: Activations, topk_ids: Tensor) -> Tensor:
        """[tokens, top_k, hidden_size]: each expert's own result. Those of no expert are undefined."""
        ones = torch.ones(len(topk_ids), 1, device=topk_ids.device)
        return torch.stack([self(rows, Routing(ids, ones)) for ids in topk_ids.split(1, dim=1)], dim=1)

    def likely_reads(self, tokens: int) -> Tensor | None:
        """Rows of bytes that are worth fetching into L2 before the routing of so many tokens is known."""
        return None

    def weights_of(self, expert: int) -> list[Tensor]:
        """Views of all that is stored for one expert. After writing to them, call `reload`."""
        weights = self.spec.gate[expert], self.spec.up[expert], self.spec.down[expert]
        return [part for weight in weights for part in vars(weight).values() if isinstance(part, Tensor)]

    def reload(self, expert: int) -> None:
        """Make anew whatever was derived from its weights."""


def _take(rows: Activations, tokens: Tensor) -> Activations:
    if isinstance(rows, Tensor):
        return rows[tokens]
    return Fp8Activations(
        rows.values.view(torch.uint8)[tokens].view(rows.values.dtype), rows.scales[tokens], rows.format
    )
