"""Routed experts and a gated shared one in plain torch."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm import Mlp, MlpSpec
from moeserve_kernels.ops.moe.experts import Experts, ExpertsSpec
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.moe.shared_gate import SharedGate, SharedGateSpec


@dataclass(frozen=True)
class FewTokenExpertsSpec:
    experts: Experts  # the kernel that serves more tokens, whose weights are shared
    experts_spec: ExpertsSpec
    shared: MlpSpec
    shared_gate: Tensor  # [hidden_size], in the activations' type


class FewTokenExperts(Kernel[FewTokenExpertsSpec]):
    """The reference never serves, since the separate kernels are better."""

    capturable = True
    most_tokens = 0

    def __init__(self, spec: FewTokenExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._experts, self._shared = Experts(spec.experts_spec, target), Mlp(spec.shared, target)
        self._gate = SharedGate(SharedGateSpec(spec.shared_gate.float()), target)

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        """All of its arguments are contiguous."""
        return self._experts(x, routing, lambda: self._gate(self._shared(x), x))
