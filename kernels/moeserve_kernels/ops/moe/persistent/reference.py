"""A whole mixture of experts in plain torch: the references of its parts, one after another."""

from dataclasses import dataclass

from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import plain
from moeserve_kernels.ops.moe.experts import Experts, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.routing import Router
from moeserve_kernels.ops.residual.norm import PendingNorm


@dataclass(frozen=True)
class PersistentMoeSpec:
    """The kernels that serve the layer at more tokens, whose weights are shared."""

    router: Router
    experts: Experts
    experts_spec: ExpertsSpec
    beside_shared: bool = False  # a shared expert runs on another stream meanwhile


class PersistentMoe(Kernel[PersistentMoeSpec]):
    """The reference never serves, since the separate kernels are better."""

    capturable = True
    most_tokens = 0

    def __init__(self, spec: PersistentMoeSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._route, self._experts = Router(spec.router.spec, target), Experts(spec.experts_spec, target)

    def __call__(
        self,
        x: Tensor | PendingNorm,
        live: Tensor,
        chosen: Tensor | None = None,
        shared: Shared | None = None,
    ) -> Tensor:
        """`live` and `chosen` are the router's arguments, and `shared` is the experts'."""
        rows = plain(x.run()) if isinstance(x, PendingNorm) else x
        return self._experts(rows, self._route(rows, live, chosen), shared)
