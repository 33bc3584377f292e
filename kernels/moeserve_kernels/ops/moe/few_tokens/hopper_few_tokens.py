"""Launches few_up.cu and few_down.cu."""

from collections.abc import Mapping

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm.gemv_ring import ring_bytes, splitting_warps
from moeserve_kernels.ops.gemm.hopper_bf16 import dense_values
from moeserve_kernels.ops.gemm.hopper_layout import BLOCK
from moeserve_kernels.ops.gemm.hopper_tiles import lone_splits
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.ops.moe.few_tokens.reference import FewTokenExperts, FewTokenExpertsSpec
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.runtime.cuda.launch import shared_kernel
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap

MOST_TOKENS, MOST_TOP_K = 4, 10
MOST_WARPS, REGISTERS = 10, 104
DEPTH, STAGES = 3, 4  # of the two kernels' rings
UP_BYTES, DOWN_BYTES = 130 * 1024, 94 * 1024  # of shared memory
LEAST_FILL = 0.7  # of the SMs; with fewer CTAs, few_down.cu cannot keep the memory busy


class HopperFewTokenExperts(FewTokenExperts):
    name = "hopper"
    most_tokens = MOST_TOKENS

    def __init__(self, spec: FewTokenExpertsSpec, target: Target) -> None:
        assert isinstance(spec.experts, HopperExperts)
        self.target, gate_up = target, spec.experts.gate_up
        self._gate_up, self._down = gate_up.stored(), spec.experts.down.stored()[:2]
        shared = [dense_values(w, target) for w in (spec.shared.gate, spec.shared.up, spec.shared.down)]
        self._shared_weights = *shared, spec.shared_gate.clone()  # bulk copies need it aligned
        self._shared_down = TensorMap(shared[2])
        self._width, top_k = gate_up.outputs, spec.experts_spec.top_k
        self._places = MOST_TOKENS * top_k + 1
        constants = dict(
            gate_up.constants, TOP_K=top_k, TOKENS=MOST_TOKENS, FP8_INPUT=False, LEAVES_ROOM=True
        )
        # Together they fill an SM's shared memory, so that each SM gets at most one CTA of each.
        self._run_up = shared_kernel(
            "ops/moe/few_tokens/few_up.cu", **constants, BY_GROUP=False, CTAS=target.num_sms, DEPTH=DEPTH,
            THREADS=32 * splitting_warps(gate_up.inputs, MOST_WARPS), REGISTERS=REGISTERS,
            SHARED_BYTES=UP_BYTES,
        )  # fmt: skip
        self._run_down = shared_kernel(
            "ops/moe/few_tokens/few_down.cu", **constants, SPLITS=self._width // BLOCK, STAGES=STAGES,
            THREADS=288, SHARED_BYTES=DOWN_BYTES,
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: FewTokenExpertsSpec, target: Target) -> str | None:
        routed, shared = spec.experts_spec, spec.shared
        if not isinstance(spec.experts, HopperExperts):
            return "needs the Hopper experts"
        if target.deterministic:
            return "orders its sums by the batch's experts"
        if {weight.format for weight in (routed.gate, routed.up, routed.down)} != {"fp8 128x128"}:
            return "needs FP8 experts with scales in blocks of 128x128"
        alike = shared.gate.shape == routed.gate.shape[1:] and shared.limit == routed.limit
        if not (alike and all(isinstance(w, DenseWeight) for w in (shared.gate, shared.up, shared.down))):
            return "needs an unquantised shared expert of the others' shape"
        panels, blocks = (size // BLOCK for size in shared.down.shape)
        if routed.top_k > MOST_TOP_K or panels > 2 * splitting_warps(BLOCK * panels, MOST_WARPS):
            return f"needs a top-k of at most {MOST_TOP_K}, and a hidden size that splits evenly over warps"
        # A cluster has a CTA for each block, and needs one for each token.
        channels = _most_shared_channels(dict(spec.experts.gate_up.constants)) * target.num_sms
        most = min(lone_splits(panels, target), channels // BLOCK)
        if not MOST_TOKENS <= blocks <= most or panels * blocks < LEAST_FILL * target.num_sms:
            return "needs experts with nearly one block of weights for each SM"
        return None

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        assert x.is_contiguous() and all(part.is_contiguous() for part in routing)
        tokens, channels = x.shape
        hidden, output = x.new_empty(self._places, MOST_TOKENS, self._width), torch.empty_like(x)
        weights = *self._gate_up, *self._shared_weights
        self._run_up((self.target.num_sms, 1), x, tokens, routing.experts, *weights, hidden)
        ctas = channels * self._width // BLOCK**2
        self._run_down((ctas, 1), hidden, tokens, *routing, *self._down, self._shared_down, output)
        return output


def _most_shared_channels(gemm: Mapping[str, float]) -> int:
    """Of the shared expert, for a CTA of few_up.cu. Each takes two rows of `Shared`, and the gate one."""
    inputs = int(gemm["K"])
    warps = splitting_warps(inputs, MOST_WARPS)
    sums, roster = 2 * warps * MOST_TOKENS * 36 * 4, 512
    rows = (UP_BYTES - ring_bytes(gemm, warps, DEPTH) - sums - roster) // (2 * (inputs + 16))
    return min((rows - 1) // 2, 7)  # with the gate's, they are eight rows of a multiply
