"""A mixture of experts: route, dispatch, experts, combine."""

from collections.abc import Callable

from torch import Tensor

from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve_kernels.gemm import MlpSpec
from moeserve_kernels.moe import EXPERTS
from moeserve_kernels.routing import ROUTER, Router, RouterSpec, Routing, RoutingRule
from moeserve_kernels.rows import Rows, plain

# Gives this tensor-parallel rank's part of the shared expert's output, as `GatedMlp.partial` does.
SharedExpert = Callable[[Rows], Tensor]


def router(build: Builder, experts: int, channels: int, rule: RoutingRule, bias: str | None = None) -> Router:
    weight = build.tensor("weight", experts, channels, dtype=build.target.dtype)
    return build.kernel(ROUTER, RouterSpec(weight, rule, build.tensor(bias, experts) if bias else None))


class MixtureOfExperts:
    def __init__(
        self,
        build: Builder,
        route: Router,
        width: int,
        shared: SharedExpert | None = None,
        limit: float | None = None,
    ) -> None:
        """`build` is at the module that holds the experts' weights."""
        count, channels = route.spec.weight.shape
        weights = build.source.experts(build.path, count, (width, channels), range(count))
        self.route, self.shared = route, shared
        self.experts = build.kernel(EXPERTS, MlpSpec(*weights, limit))
        self.input_format = self.experts.input_format

    def __call__(self, x: Rows, batch: Batch) -> Tensor:
        return self.mix(x, self.route(plain(x), batch.token_slots), x, batch)

    def mix(self, x: Rows, routing: Routing, shared_input: Rows, batch: Batch) -> Tensor:
        """For families that route, or feed their experts, in a way of their own."""
        return self.experts(x, routing, self.shared(shared_input) if self.shared else None)
