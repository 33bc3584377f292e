"""Experts on a GPU: two grouped products, with the gather, SwiGLU and requantisation inside them."""

from typing import Any, ClassVar

from torch import Tensor

from moeserve_kernels.buckets import BUCKETS
from moeserve_kernels.gemm.hopper_linear import HopperProduct
from moeserve_kernels.gemm.product import Groups, Product, mlp_refusal
from moeserve_kernels.gemm.triton_linear import NativeFp4Product, TritonProduct
from moeserve_kernels.moe.reference import Experts, ExpertsSpec, Shared
from moeserve_kernels.moe.triton_grouping import combine, group_by_expert
from moeserve_kernels.routing.reference import Routing
from moeserve_kernels.rows import Rows, plain
from moeserve_kernels.target import Target


class FusedExperts(Experts):
    capturable = True
    largest_probe = BUCKETS[-1]
    product_class: ClassVar[type[Product[Any]]]

    def __init__(self, spec: ExpertsSpec, target: Target) -> None:
        self.target, self._live_share = target, spec.live_share
        self.gate_up = self.product_class(spec.gate, target, spec.up, spec.limit)
        self.down = self.product_class(spec.down, target, None, None)
        self.input_format = self.gate_up.input_format

    @classmethod
    def refusal(cls, spec: ExpertsSpec, target: Target) -> str | None:
        return mlp_refusal(cls.product_class, spec, target)

    def __call__(self, rows: Rows, routing: Routing, shared: Shared | None = None) -> Tensor:
        routing = Routing(routing.experts.contiguous(), routing.weights.contiguous())
        groups = Groups(routing.experts, self._live_share)
        if self.gate_up.needs_members(groups) or self.down.needs_members(groups):
            groups = group_by_expert(groups, self.gate_up.experts, self.target)
        hidden = self.gate_up(rows, groups, feeds=self.down.input_format)
        results = plain(self.down(hidden, groups))
        return combine(results, routing, shared() if shared else None, self.target)


class HopperExperts(FusedExperts):
    name = "hopper"
    product_class = HopperProduct


class TritonExperts(FusedExperts):
    name = "triton"
    product_class = TritonProduct


class NativeFp4Experts(FusedExperts):
    name = "native-fp4"
    product_class = NativeFp4Product
