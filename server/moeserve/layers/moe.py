"""A mixture of experts: route, dispatch, experts, combine."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moeserve.checkpoint.source import ALL
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.side_stream import on_side_stream
from moeserve.parallel.dispatch import Dispatcher, Stage
from moeserve.parallel.placement import Placement
from moeserve_kernels.formats.activations import Activations, Fp8Format, plain
from moeserve_kernels.ops.moe.dispatch import EXPERT_MAP, PERMUTE, ExpertMapSpec, PermuteSpec
from moeserve_kernels.ops.moe.experts import EXPERTS, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.routing import ROUTER, Router, RouterSpec, Routing, RoutingRule

# Gives this tensor-parallel rank's part of the shared expert's output, as `GatedMlp.partial` does.
SharedExpert = Callable[[Activations], Tensor]
# With this few tokens the router leaves the card idle, so the shared expert runs beside it.
FEW_TOKENS = 32


def router(
    build: Builder, experts: int, hidden_size: int, rule: RoutingRule, bias: str | None = None
) -> Router:
    weight = build.tensor("weight", experts, hidden_size, dtype=build.target.dtype)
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
        count, hidden_size = route.spec.weight.shape
        meshes, top_k = build.meshes, route.spec.rule.top_k
        placement = meshes.placement(build.path, count)
        # A rank holds some experts whole, or else a part of every expert's width.
        rows = meshes.tensor.shard(width) if meshes.expert.size == 1 else ALL
        held = placement.held[meshes.expert.rank]
        weights = build.source.experts(build.path, count, (width, hidden_size), held, rows)
        self.route, self.shared = route, shared
        self.experts = build.kernel(
            EXPERTS, ExpertsSpec(*weights, limit, top_k, live_share=len(held) / count)
        )
        self.input_format = self.experts.input_format
        self.locate = _locator(build, placement, top_k)
        self.dispatch = None
        if meshes.exchanges_tokens:
            self.dispatch = Dispatcher(
                meshes, _hops(build, placement, route, self.input_format), self.experts
            )

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        shared = self._start_shared(x, batch)
        rows, routing = self.routed(x, batch)
        if self.locate:
            routing = Routing(self.locate(routing.experts), routing.weights)
        if self.dispatch:
            return self.dispatch(rows, routing, shared, batch.max_rank_tokens, batch.fixed_shapes)
        return self.experts(rows, routing, shared)

    def routed(self, x: Activations, batch: Batch) -> tuple[Activations, Routing]:
        """What the routed experts read, and which of them read it. Some families have a way of their own."""
        return x, self.route(plain(x), batch.token_slots)

    def _start_shared(self, x: Activations, batch: Batch) -> Shared | None:
        if not self.shared:
            return None
        work, device = partial(self.shared, x), batch.token_slots.device
        # A second stream costs the host time, except in a graph. A dispatcher overlaps the work by itself.
        short = batch.fixed_shapes and len(batch.token_slots) <= FEW_TOKENS
        return on_side_stream(work, device) if short and device.type == "cuda" and not self.dispatch else work


def _locator(build: Builder, placement: Placement, top_k: int) -> Callable[[Tensor], Tensor] | None:
    """From experts to their places, counting the load. Places are this rank's own unless tokens travel."""
    meshes, device, stride = build.meshes, build.target.device, placement.places_per_rank
    if not (meshes.expert.size > 1 or meshes.exchanges_tokens or meshes.load.recorder):
        return None
    turns = placement.turns(first=meshes.expert.rank // meshes.tensor.size)
    if build.target.deterministic:  # the copy that serves a token decides the order of its sum
        turns = [places[:1] for places in placement.places]
    window = range(meshes.expert.size * stride)
    if not meshes.exchanges_tokens:
        window = window[meshes.expert.shard(len(window))]
    spec = ExpertMapSpec(torch.tensor(turns, dtype=torch.int32, device=device), top_k, window)
    return partial(build.kernel(EXPERT_MAP, spec), counts=meshes.load.watch(build.path, placement, device))


def _hops(build: Builder, placement: Placement, route: Router, format: Fp8Format | None) -> list[Stage]:
    meshes, hops = build.meshes, []
    places = meshes.expert.size * placement.places_per_rank
    for group in meshes.across_and_within_nodes or (meshes.expert,):
        places //= group.size
        spec = PermuteSpec(group.size, places, route.spec.rule.top_k, route.spec.weight.shape[1], format)
        hops.append(Stage(group, build.kernel(PERMUTE, spec)))
    return hops
