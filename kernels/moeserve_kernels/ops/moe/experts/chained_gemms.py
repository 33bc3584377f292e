"""Launches chained_gemms.cu."""

import math

import torch
from torch import Tensor

from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.gemm.base import ExpertGroups, GemmLoad
from moeserve_kernels.ops.gemm.hopper_layout import BLOCK
from moeserve_kernels.ops.gemm.hopper_linear import LANES, HopperGemm
from moeserve_kernels.ops.gemm.hopper_tiles import MULTIPLYING_WARPS, PersistentTile
from moeserve_kernels.runtime.cuda.launch import shared_bytes_each, shared_kernel

BLOCK_M = 16
MOST_TOKENS = 128
TICKET_WORDS = 32  # of `Progress`, ahead of each expert's count


class ChainedGemms:
    """Two calls of one instance may not overlap, since they share its counters."""

    def __init__(self, gate_up: HopperGemm, down: HopperGemm) -> None:
        self._gate_up, self._down = gate_up, down
        self._suited = gate_up.has_format_of(down) and down.outputs % (2 * BLOCK) == 0 and down.inputs > BLOCK
        self._progress = gate_up.weights[0].new_zeros(TICKET_WORDS + gate_up.experts, dtype=torch.int32)

    def tile(self, load: GemmLoad) -> PersistentTile | None:
        """The one that both GEMMs have for this load, if one launch can run them with it."""
        gemm, tile = self._gate_up, self._gate_up.tile(load)
        if not (self._suited and load.tokens <= MOST_TOKENS and isinstance(tile, PersistentTile)):
            return None
        # Down waits for the last wave of gate and up. Few waves, or long ones, leave it too little to do.
        tiles = gemm.experts * -math.expm1(-load.rows / gemm.experts) * gemm.outputs / BLOCK
        fills = tiles > gemm.target.num_sms * tile.ctas_per_sm * (1 if gemm.shape.blocks <= 16 else 1.5)
        return tile if fills and tile.block_m == BLOCK_M and tile == self._down.tile(load) else None

    def __call__(self, rows: Activations, groups: ExpertGroups, tile: PersistentTile) -> Tensor:
        """A row of results for each top-k id. Rows of no expert are garbage."""
        gate_up, down, target = self._gate_up, self._down, self._gate_up.target
        (tokens, top_k), ctas = groups.experts.shape, target.num_sms * tile.ctas_per_sm
        x, x_scales = gate_up.input_tensors(rows, gate_up.input_format)
        hidden = ActivationBuffer(
            (tokens * top_k, down.inputs), target.device, down.input_format, keep_plain=False
        )
        results = torch.empty(tokens * top_k, down.outputs, dtype=target.dtype, device=target.device)
        kernel = shared_kernel(
            "ops/moe/experts/chained_gemms.cu", **dict(gate_up.constants), FP8_INPUT=x_scales is not None,
            TOP_K=top_k, OWN_SORT=tokens <= LANES, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK, SIDES=2, PERSISTENT=True,
            CTAS=ctas, CTAS_PER_SM=tile.ctas_per_sm, SPLITS=1, BY_WARP=tile.by_warp, SWAP_AB=True,
            STAGED=x_scales is not None, THREADS=LANES * (MULTIPLYING_WARPS + 2),
            SHARED_BYTES=shared_bytes_each(target.shared_memory, tile.ctas_per_sm),
        )  # fmt: skip
        kernel(
            (ctas, min(tokens, 1)), x, x_scales, x.stride(0) * x.itemsize, tokens,
            groups.experts, groups.counts, groups.members, *gate_up.weights, hidden.tensors[0], hidden.scales,
            *down.weights[:3], results, self._progress,
        )  # fmt: skip
        return results
