"""Experts on a GPU: two grouped GEMMs, with the gather, SwiGLU and requantisation inside them."""

from typing import Any, ClassVar

from torch import Tensor

from moeserve_kernels.core.buckets import BUCKETS
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.ops.gemm.base import ExpertGroups, Gemm, load_of, mlp_refusal
from moeserve_kernels.ops.gemm.hopper_layout import BLOCK
from moeserve_kernels.ops.gemm.hopper_linear import HopperGemm
from moeserve_kernels.ops.gemm.hopper_tiles import CombineTile, combine_tile
from moeserve_kernels.ops.gemm.triton_linear import NativeFp4Gemm, TritonGemm
from moeserve_kernels.ops.moe.experts.chained_gemms import ChainedGemms
from moeserve_kernels.ops.moe.experts.reference import Experts, ExpertsSpec, Shared
from moeserve_kernels.ops.moe.experts.triton_grouping import combine, group_by_expert
from moeserve_kernels.ops.moe.routing.reference import Routing

# Weights that are fetched before the routing is known: about half of L2, and one block in every few, so that
# memory stays busy with the others while L2 serves these.
PREFETCHED_BYTES, PREFETCH_STEP = 28 * 2**20, 2


class FusedExperts(Experts):
    capturable = True
    largest_probe = BUCKETS[-1]
    gemm_class: ClassVar[type[Gemm[Any]]]

    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        self.target, self._live_share = target, spec.routed_share
        self.gate_up = self.gemm_class(spec.gate, target, spec.up, spec.limit)
        self.down = self.gemm_class(spec.down, target, None, None)
        self.input_format = self.gate_up.input_format

    @classmethod
    def refusal(cls, spec: ExpertsSpec, target: Target) -> str | None:
        return mlp_refusal(cls.gemm_class, spec, target)

    def __call__(self, rows: Activations, routing: Routing, shared: Shared | None = None) -> Tensor:
        routing = Routing(routing.experts.contiguous(), routing.weights.contiguous())
        return self._combined(rows, self._groups(routing.experts), routing, shared)

    def unweighted(self, rows: Activations, topk_ids: Tensor) -> Tensor:
        return self._results(rows, self._groups(topk_ids.contiguous())).unflatten(0, topk_ids.shape)

    def weights_of(self, expert: int) -> list[Tensor]:
        distinct = {id(part): part for gemm in (self.gate_up, self.down) for part in gemm.stored()}
        return [part.view(self.down.experts, -1)[expert] for part in distinct.values()]

    def _groups(self, topk_ids: Tensor) -> ExpertGroups:
        groups = ExpertGroups(topk_ids, self._live_share)
        if self.gate_up.needs_members(groups) or self.down.needs_members(groups):
            return group_by_expert(groups, self.gate_up.experts, self.target)
        return groups

    def _hidden(self, rows: Activations, groups: ExpertGroups) -> Activations:
        return self.gate_up(rows, groups, feeds=self.down.input_format)

    def _results(self, rows: Activations, groups: ExpertGroups) -> Tensor:
        return plain(self.down(self._hidden(rows, groups), groups))

    def _combined(
        self, rows: Activations, groups: ExpertGroups, routing: Routing, shared: Shared | None
    ) -> Tensor:
        return combine(self._results(rows, groups), routing, shared() if shared else None, self.target)


class HopperExperts(FusedExperts):
    name = "hopper"
    gemm_class = HopperGemm
    gate_up: HopperGemm
    down: HopperGemm

    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.gate_up.precedes(self.down)
        self.chained = ChainedGemms(self.gate_up, self.down)
        self._routed_ids = spec.top_k * spec.routed_share  # of a token

    def likely_reads(self, tokens: int) -> Tensor | None:
        """With a row for each expert on average, most experts are read whatever the routing."""
        gemm = self.gate_up
        if tokens * self._routed_ids < gemm.experts:
            return None
        blocks = gemm.weights[0].view(gemm.experts * gemm.outputs * gemm.inputs // BLOCK**2, -1)
        return blocks[::PREFETCH_STEP][: PREFETCHED_BYTES // blocks.shape[1]]

    def combine_tile(self, groups: ExpertGroups) -> CombineTile | None:
        return combine_tile(self.down.shape, load_of(0, groups), groups.experts.shape[1], self.target)

    def _results(self, rows: Activations, groups: ExpertGroups) -> Tensor:
        if tile := self.chained.tile(load_of(0, groups)):
            return self.chained(rows, groups, tile)
        return super()._results(rows, groups)

    def _combined(
        self, rows: Activations, groups: ExpertGroups, routing: Routing, shared: Shared | None
    ) -> Tensor:
        # A shared expert runs on another stream, and waiting for it would hold up the weights.
        if shared or not (tile := self.combine_tile(groups)):
            return super()._combined(rows, groups, routing, shared)
        return self.down.combined(self._hidden(rows, groups), groups, routing.weights, tile)


class TritonExperts(FusedExperts):
    name = "triton"
    gemm_class = TritonGemm


class NativeFp4Experts(FusedExperts):
    name = "native-fp4"
    gemm_class = NativeFp4Gemm
