"""A mixture of experts: route, dispatch, experts, combine."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from moeserve.checkpoint.source import ALL
from moeserve.layers.batch import Batch, in_image
from moeserve.layers.builder import Builder
from moeserve.layers.decoder import ExchangingSublayer
from moeserve.layers.linear import MlpWeights, gated_mlp, mlp_weights
from moeserve.layers.residual.prenorm import NormReader
from moeserve.layers.side_stream import on_side_stream
from moeserve.parallel.dispatch import Dispatcher, Stage
from moeserve.parallel.mesh import Meshes
from moeserve.parallel.overlap import Resumable
from moeserve.parallel.placement import LONGEST_ROUND, Placement
from moeserve.parallel.rebalance import MovableLayer
from moeserve_kernels.formats.activations import Activations, Fp8Format, plain
from moeserve_kernels.formats.weights import append_expert
from moeserve_kernels.ops.gemm.reference import MlpSpec, fp4_input_scale
from moeserve_kernels.ops.moe.dispatch import EXPERT_MAP, PERMUTE, ExpertMapSpec, PermuteSpec
from moeserve_kernels.ops.moe.experts import EXPERTS, Experts, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.few_tokens import (
    FEW_TOKEN_EXPERTS,
    FewTokenExperts,
    FewTokenExpertsSpec,
    HopperFewTokenExperts,
)
from moeserve_kernels.ops.moe.persistent import (
    PERSISTENT_MOE,
    HopperPersistentMoe,
    PersistentMoe,
    PersistentMoeSpec,
)
from moeserve_kernels.ops.moe.routing import ROUTER, Router, RouterSpec, Routing, RoutingRule
from moeserve_kernels.ops.moe.shared_gate import SHARED_GATE, SharedGateSpec
from moeserve_kernels.ops.residual.norm import PendingNorm

# Gives this tensor-parallel rank's part of the shared expert's output, as `GatedMlp.partial` does.
SharedExpert = Callable[[Activations], Tensor]
# With this few tokens the router leaves the card idle, so the shared expert runs beside it.
FEW_TOKENS = 32


def router(
    build: Builder,
    experts: int,
    hidden_size: int,
    rule: RoutingRule,
    bias: str | None = None,
    shared_gate: Tensor | None = None,
) -> Router:
    weight = build.tensor("weight", experts, hidden_size, dtype=build.target.dtype)
    return build.kernel(
        ROUTER, RouterSpec(weight, rule, build.tensor(bias, experts) if bias else None, shared_gate)
    )


class MixtureOfExperts(ExchangingSublayer, NormReader):
    weighs_inputs = False  # the routing weights scale the experts' inputs, not their outputs

    def __init__(
        self,
        build: Builder,
        route: Router,
        width: int,
        shared: SharedExpert | None = None,
        limit: float | None = None,
        weights: MlpWeights | None = None,
        gated_shared: tuple[MlpSpec, Tensor] | None = None,
    ) -> None:
        """`build` is at the module that holds the experts' weights, which are read unless given.

        `gated_shared` has the weights of `shared` and of its sigmoid gate, if it has one.
        """
        count, hidden_size = route.spec.weight.shape
        meshes, top_k = build.meshes, route.spec.width
        placement = meshes.placement(build.path, count)
        held = placement.held[meshes.expert.rank]
        weights = weights or _expert_weights(build, count, hidden_size, width, held)
        live_share = len(held) / count
        self.route, self.shared = route, shared
        self.route_images: Router | None = None  # for images' tokens, if they have a router of their own
        shared_last, movable = route.spec.shared_gate is not None, meshes.load.rebalancer is not None
        spec = ExpertsSpec(*weights, limit, top_k, live_share, shared_last, movable)
        self.experts = build.kernel(EXPERTS, spec)
        self.input_format = self.experts.input_format
        self.locate = _locator(build, placement, spec, self.experts)
        self.dispatch = None
        if meshes.exchanges_tokens:
            packet = route.spec.rule.top_k, hidden_size, self.input_format
            peers = meshes.links.all_to_all(build.target, *packet) if meshes.links else None
            stages = _stages(build, placement, route, self.input_format)
            self.dispatch = Dispatcher(meshes, stages, self.experts, peers, build.path)
        elif not shared:  # else memory has the shared expert to read meanwhile
            route.likely_reads = self.experts.likely_reads
        whole = PersistentMoeSpec(route, self.experts, spec, beside_shared=shared is not None)
        self.few_tokens, self.persistent = None, None
        if not (self.locate or self.weighs_inputs):
            if gated_shared:
                self.few_tokens = _few_tokens(build, FewTokenExpertsSpec(self.experts, spec, *gated_shared))
            self.persistent = None if self.few_tokens else _persistent(build, whole)

    def run(self, x: Activations, batch: Batch) -> Resumable[Tensor]:
        if self.few_tokens and 0 < len(batch.token_slots) <= self.few_tokens.most_tokens:
            x = plain(x).contiguous()
            return self.few_tokens(x, self.routed(x, batch)[1])
        shared = self._start_shared(x, batch)
        if persistent := self._persistent_for(batch):
            return persistent(plain(x), batch.token_slots, self.chosen(batch), shared)
        rows, routing = self.routed(x, batch)
        if self.locate:
            routing = Routing(self.locate(routing.experts), routing.weights)
        if self.dispatch:
            return (
                yield from self.dispatch(rows, routing, shared, batch.max_rank_tokens, batch.fixed_shapes)
            )
        return self.experts(rows, routing, shared)

    def fuses_norm(self, batch: Batch) -> bool:
        return not self.shared and self._persistent_for(batch) is not None

    def after_norm(self, pending: PendingNorm, batch: Batch) -> Tensor:
        assert self.persistent
        return self.persistent(pending, batch.token_slots, self.chosen(batch))

    def chosen(self, batch: Batch) -> Tensor | None:
        """Each token's experts, in a family whose router only weighs them."""
        return None

    def routed(self, x: Activations, batch: Batch) -> tuple[Activations, Routing]:
        """What the routed experts read, and which of them read it. Some families have a way of their own."""
        routing = self.route(plain(x), batch.token_slots, self.chosen(batch))
        if self.route_images and batch.image_spans is not None:
            pairs = zip(self.route_images(plain(x), batch.token_slots), routing, strict=True)
            routing = Routing(*(torch.where(batch.plan(in_image, 1), *pair) for pair in pairs))
        return x, routing

    def _persistent_for(self, batch: Batch) -> PersistentMoe | None:
        few = self.persistent and 0 < len(batch.token_slots) <= self.persistent.most_tokens
        return self.persistent if few and batch.image_spans is None else None

    def _start_shared(self, x: Activations, batch: Batch) -> Shared | None:
        if not self.shared:
            return None
        work, device = partial(self.shared, x), batch.token_slots.device
        # A second stream costs the host time, except in a graph. A dispatcher overlaps the work by itself.
        short = batch.fixed_shapes and len(batch.token_slots) <= FEW_TOKENS
        return on_side_stream(work, device) if short and device.type == "cuda" and not self.dispatch else work


def with_gated_shared_expert(
    build: Builder, count: int, hidden_size: int, width: int, shared_width: int, rule: RoutingRule
) -> MixtureOfExperts:
    """Adds sigmoid(x . gate) * mlp(x) to the routed experts' sum.

    A shared expert that is like the others runs as one more of them, which saves three launches and a stream.
    """
    shared = mlp_weights(build / "shared_expert", hidden_size, shared_width)
    gate = build.tensor("shared_expert_gate.weight", 1, hidden_size, dtype=build.target.dtype)[0]
    weights = None
    if not _maps_experts(build.meshes):
        weights = _expert_weights(build / "experts", count, hidden_size, width, range(count))
        if all((a.shape[1:], a.format) == (b.shape, b.format) for a, b in zip(weights, shared, strict=True)):
            weights = cast(MlpWeights, tuple(map(append_expert, weights, shared)))
            route = router(build / "gate", count, hidden_size, rule, shared_gate=gate)
            return MixtureOfExperts(build / "experts", route, width, weights=weights)

    mlp, gating = gated_mlp(build, shared), build.kernel(SHARED_GATE, SharedGateSpec(gate.float()))
    route = router(build / "gate", count, hidden_size, rule)
    return MixtureOfExperts(
        build / "experts", route, width, lambda x: gating(mlp(x), plain(x)), weights=weights,
        gated_shared=(MlpSpec(*shared), gate),
    )  # fmt: skip


def _few_tokens(build: Builder, spec: FewTokenExpertsSpec) -> FewTokenExperts | None:
    """Two launches for the routed experts and the shared one, where a kernel offers that."""
    if HopperFewTokenExperts.refusal(spec, build.target):
        return None
    kernel = build.kernel(FEW_TOKEN_EXPERTS, spec)
    return kernel if kernel.most_tokens else None


def _persistent(build: Builder, spec: PersistentMoeSpec) -> PersistentMoe | None:
    """One launch for the whole layer at few tokens, where a kernel offers that."""
    if HopperPersistentMoe.refusal(spec, build.target):
        return None
    kernel = build.kernel(PERSISTENT_MOE, spec)
    return kernel if kernel.most_tokens else None


def _expert_weights(
    build: Builder, count: int, hidden_size: int, width: int, held: Sequence[int]
) -> MlpWeights:
    """A rank holds some experts whole, or else a part of every expert's width."""
    meshes = build.meshes
    rows = meshes.tensor.shard(width) if meshes.expert.size == 1 else ALL
    return build.source.experts(build.path, count, (width, hidden_size), held, rows)


def _maps_experts(meshes: Meshes) -> bool:
    """Whether top-k ids are translated, or counted, on their way to the experts."""
    return bool(meshes.expert.size > 1 or meshes.exchanges_tokens or meshes.load.recorder)


def _locator(
    build: Builder, placement: Placement, spec: ExpertsSpec, experts: Experts
) -> Callable[[Tensor], Tensor] | None:
    """Maps top-k ids to physical experts, and counts the load. Without an all-to-all they are local ones."""
    meshes, device, stride = build.meshes, build.target.device, placement.places_per_rank
    if not _maps_experts(meshes):
        return None
    turns = placement.turns(meshes.expert.rank // meshes.tensor.size, LONGEST_ROUND if spec.movable else None)
    if build.target.deterministic:  # the copy that serves a token decides the order of its sum
        turns = [places[:1] for places in placement.places]
    window = range(meshes.expert.size * stride)
    if not meshes.exchanges_tokens:
        window = window[meshes.expert.shard(len(window))]
    table = torch.tensor(turns, dtype=torch.int32, device=device)
    counts = meshes.load.watch(build.path, placement, device)
    if rebalancer := meshes.load.rebalancer:
        stored = [(w.format, fp4_input_scale(w, build.target)) for w in (spec.gate, spec.up, spec.down)]
        rebalancer.layers.append(
            MovableLayer(build.path, placement, experts, table, counts, f"{experts.name} {stored}")
        )
    return partial(build.kernel(EXPERT_MAP, ExpertMapSpec(table, spec.top_k, window)), counts=counts)


def _stages(build: Builder, placement: Placement, route: Router, format: Fp8Format | None) -> list[Stage]:
    meshes, stages = build.meshes, []
    places = meshes.expert.size * placement.places_per_rank
    for group in meshes.across_and_within_nodes or (meshes.expert,):
        places //= group.size
        spec = PermuteSpec(group.size, places, route.spec.rule.top_k, route.spec.weight.shape[1], format)
        stages.append(Stage(group, build.kernel(PERMUTE, spec)))
    return stages
