"""Launches persistent_moe.cu."""

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.gemv_ring import (
    norm_arguments,
    over_half,
    ring_bytes,
    splitting_warps,
    staged_bytes,
    under_half,
)
from moeserve_kernels.ops.moe.experts import Shared
from moeserve_kernels.ops.moe.experts.fused import HopperExperts
from moeserve_kernels.ops.moe.experts.triton_grouping import combine
from moeserve_kernels.ops.moe.persistent.reference import PersistentMoe, PersistentMoeSpec
from moeserve_kernels.ops.moe.routing import Routing
from moeserve_kernels.ops.moe.routing.cuda_router import LANES, CudaRouter, top_k_constants
from moeserve_kernels.ops.residual.norm import PendingNorm
from moeserve_kernels.runtime.cuda.launch import shared_kernel

MOST_WARPS, FEWEST_WARPS = 16, 5
# In all of a token's experts. With more weights, launches matter little and wgmma is faster.
MOST_WEIGHTS = 2**26
# Polls for a CTA that has not started, each about half a microsecond, before its share is adopted.
PATIENCE = 2000
# With 12 warps or more this is over half of an SM's registers, and it leaves enough for gemv_dense.cu.
REGISTERS = 88
# Pieces in a CTA: those that its rings hold, and those that are usually on their way.
RING_PIECES, WINDOW_PIECES = 48, 32


def tokens_served(spec: PersistentMoeSpec) -> int:
    """Each token reads its own experts. Beyond this, the separate kernels win when tokens share experts."""
    if spec.beside_shared:
        return 1
    return 4 if 2 * _weights_read(spec) <= MOST_WEIGHTS else 2


def _weights_read(spec: PersistentMoeSpec) -> int:
    _, width, hidden_size = spec.experts_spec.gate.shape
    return 3 * spec.router.spec.width * width * hidden_size


class HopperPersistentMoe(PersistentMoe):
    """Two calls of one instance may not overlap, since they share its mailboxes."""

    name = "hopper"

    def __init__(self, spec: PersistentMoeSpec, target: Target) -> None:
        assert isinstance(spec.router, CudaRouter) and isinstance(spec.experts, HopperExperts)
        self.target, self._router, self._beside_shared = target, spec.router, spec.beside_shared
        route, gate_up, down = spec.router.spec, spec.experts.gate_up, spec.experts.down
        self._weights = *gate_up.weights, *down.weights[:3]
        self._constants = dict(gate_up.constants) | top_k_constants(route)
        self._hidden_size, self._warps = gate_up.inputs, splitting_warps(gate_up.inputs, MOST_WARPS)
        self.most_tokens = tokens_served(spec)

        logits = (-(-len(route.weight) // LANES) + (route.shared_gate is not None)) * LANES
        words, sizes = logits + route.width * gate_up.outputs // 2, range(1, self.most_tokens + 1)
        ones = torch.ones(target.num_sms, dtype=torch.int32, device=target.device)
        # The claims and the two exchanges, for each number of tokens.
        self._states = {n: (torch.zeros_like(ones), ones.new_full((2, n * words), -1)) for n in sizes}
        whole = ones.new_ones(self.most_tokens, 1)
        self._whole = Routing(whole, whole.float())  # takes one row as it is

    @classmethod
    def refusal(cls, spec: PersistentMoeSpec, target: Target) -> str | None:
        if not (isinstance(spec.router, CudaRouter) and isinstance(spec.experts, HopperExperts)):
            return "needs the CUDA router and the Hopper experts"
        if spec.experts.gate_up.shape.w4a8 or not spec.experts.gate_up.has_format_of(spec.experts.down):
            return "needs one weight format throughout, with FP8 inputs only for FP8 weights"
        _, width, hidden_size = spec.experts_spec.gate.shape
        warps, channels = splitting_warps(hidden_size, MOST_WARPS), spec.router.spec.width * width
        if warps < FEWEST_WARPS or hidden_size > 2 * 128 * warps or channels > 8 * 128 * warps:
            return "needs a hidden size that splits evenly over enough warps"
        return "needs small experts" if _weights_read(spec) > MOST_WEIGHTS else None

    def __call__(
        self,
        x: Tensor | PendingNorm,
        live: Tensor,
        chosen: Tensor | None = None,
        shared: Shared | None = None,
    ) -> Tensor:
        target, tokens, warps = self.target, len(live), self._warps
        claims, exchanges = self._states[tokens]
        # A shared expert's GEMVs need L1, and registers, more than the next kernel needs an early start.
        spaced_by_registers = warps * LANES * REGISTERS > 2**15 and not self._beside_shared
        room = under_half(target) if spaced_by_registers else over_half(target)
        others = staged_bytes(self._hidden_size, warps, tokens) + 256 * warps + 2048
        fitting = max(
            depth for depth in range(9) if ring_bytes(self._constants, warps, depth) + others <= room
        )
        depth = min(fitting, RING_PIECES // warps)
        registers = REGISTERS if spaced_by_registers else 1024 // warps // 8 * 8  # else at most half
        kernel = shared_kernel(
            "ops/moe/persistent/persistent_moe.cu", **self._constants, FP8_INPUT=False, SPLITS=1,
            BY_GROUP=self._constants["FP4"], TOKENS=tokens, CTAS=len(claims), PATIENCE=PATIENCE,
            DEPTH=depth, WINDOW=min(depth, WINDOW_PIECES // warps), EXCHANGE_BYTES=exchanges.nbytes // 2,
            THREADS=LANES * warps, REGISTERS=registers, SHARED_BYTES=room,
            LEAVES_ROOM=not self._beside_shared,
        )  # fmt: skip
        output = torch.empty(tokens, self._hidden_size, dtype=target.dtype, device=target.device)
        given = None if chosen is None else chosen.int().contiguous()
        router = self._router.rows, self._router.spec.bias, live, given
        kernel((len(claims), 1), *norm_arguments(x), *router, *self._weights, claims, exchanges, output)
        if not shared:
            return output
        # Added by a second launch, so that the first need not wait for the side stream.
        return combine(output, Routing(*(part[:tokens] for part in self._whole)), shared(), target)
