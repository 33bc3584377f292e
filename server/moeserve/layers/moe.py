"""A mixture of experts: route, dispatch, experts, combine."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moeserve.checkpoint.source import ALL
from moeserve.layers.aside import run_aside
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.parallel.dispatch import Dispatcher, Hop
from moeserve.parallel.placement import Placement
from moeserve_kernels.dispatch import LOCATOR, PACKER, LocatorSpec, PackerSpec
from moeserve_kernels.moe import EXPERTS, ExpertsSpec, Shared
from moeserve_kernels.routing import ROUTER, Router, RouterSpec, Routing, RoutingRule
from moeserve_kernels.rows import Fp8Format, Rows, plain

# Gives this tensor-parallel rank's part of the shared expert's output, as `GatedMlp.partial` does.
SharedExpert = Callable[[Rows], Tensor]
# With this few tokens the router leaves the card idle, so the shared expert runs beside it.
FEW_TOKENS = 32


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
        meshes, top_k = build.meshes, route.spec.rule.top_k
        placement = meshes.placement(build.path, count)
        # A rank holds some experts whole, or else a part of every expert's width.
        rows = meshes.tensor.share(width) if meshes.expert.size == 1 else ALL
        held = placement.held[meshes.expert.rank]
        weights = build.source.experts(build.path, count, (width, channels), held, rows)
        self.route, self.shared, self.group = route, shared, meshes.tensor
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

    def __call__(self, x: Rows, batch: Batch) -> Tensor:
        shared = self._start_shared(x, batch)
        rows, routing = self.routed(x, batch)
        if self.locate:
            routing = Routing(self.locate(routing.experts), routing.weights)
        if self.dispatch:
            part = self.dispatch(rows, routing, shared, batch.max_rank_tokens, batch.fixed_shapes)
        else:
            part = self.experts(rows, routing, shared)
        return self.group.all_reduce(part)

    def routed(self, x: Rows, batch: Batch) -> tuple[Rows, Routing]:
        """What the routed experts read, and which of them read it. Some families have a way of their own."""
        return x, self.route(plain(x), batch.token_slots)

    def _start_shared(self, x: Rows, batch: Batch) -> Shared | None:
        if not self.shared:
            return None
        work, device = partial(self.shared, x), batch.token_slots.device
        # A second stream costs the host time, except in a graph. A dispatcher overlaps the work by itself.
        short = batch.fixed_shapes and len(batch.token_slots) <= FEW_TOKENS
        return run_aside(work, device) if short and device.type == "cuda" and not self.dispatch else work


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
        window = window[meshes.expert.share(len(window))]
    spec = LocatorSpec(torch.tensor(turns, dtype=torch.int32, device=device), top_k, window)
    return partial(build.kernel(LOCATOR, spec), counts=meshes.load.watch(build.path, placement, device))


def _hops(build: Builder, placement: Placement, route: Router, format: Fp8Format | None) -> list[Hop]:
    meshes, hops = build.meshes, []
    places = meshes.expert.size * placement.places_per_rank
    for group in meshes.across_and_within_nodes or (meshes.expert,):
        places //= group.size
        spec = PackerSpec(group.size, places, route.spec.rule.top_k, route.spec.weight.shape[1], format)
        hops.append(Hop(group, build.kernel(PACKER, spec)))
    return hops
