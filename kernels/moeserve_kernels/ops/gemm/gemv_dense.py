"""Launches gemv_dense.cu, for a projection whose weights fit in half of the card's shared memory."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Activations
from moeserve_kernels.ops.gemm.gemv_ring import (
    norm_arguments,
    over_half,
    ring_bytes,
    staged_bytes,
    under_half,
)
from moeserve_kernels.ops.gemm.hopper_bf16 import aligned
from moeserve_kernels.ops.gemm.reference import LinearSpec
from moeserve_kernels.ops.residual.norm import PendingNorm
from moeserve_kernels.runtime.cuda.launch import Argument, shared_kernel

MOST_TOKENS = 8
MOST_NORMED_TOKENS = 2  # every CTA repeats the norm
WARPS, REGISTERS = 8, 80  # they fit beside persistent_moe.cu
LEAST_FILL = 0.8  # of the SMs; with fewer CTAs, split-K is faster


class DenseGemv:
    """It shares the weights, and their `constants`, with the GEMM that serves more tokens."""

    def __init__(
        self, spec: LinearSpec, weights: Sequence[Argument], constants: Mapping[str, float], target: Target
    ) -> None:
        self._weights, self._constants, self._target = weights, constants, target
        self._outputs, self._inputs = spec.weight.shape
        self._before_attention = spec.follows_norm
        slices = -(-self._outputs // 32) * 2  # FP8 rows are shuffled within runs of 32
        self._slices = -(-slices // target.num_sms)
        self._ctas = -(-slices // self._slices)
        even = self._inputs % (128 * WARPS) == 0 and self._inputs <= 4 * 128 * WARPS
        fits = self._bytes(MOST_NORMED_TOKENS * spec.follows_norm) <= under_half(target)
        fills = self._ctas >= LEAST_FILL * target.num_sms
        refused = constants["W4A8"] or spec.float32_output or target.deterministic
        self.most_tokens = MOST_TOKENS if even and fits and fills and not refused else 0
        self.most_normed_tokens = min(self.most_tokens, MOST_NORMED_TOKENS * spec.follows_norm)

    def __call__(self, rows: Activations) -> Tensor:
        """The rows must be in the weights' input format."""
        if isinstance(rows, Fp8Activations):
            return self._launch(aligned(rows.values), len(rows.values), rows.scales.contiguous())
        return self._launch(rows, len(rows))

    def after_norm(self, pending: PendingNorm) -> Tensor:
        return self._launch(pending, len(pending.update))

    @property
    def _depth(self) -> int:
        return self._slices * self._inputs // (128 * WARPS)

    def _bytes(self, normed_tokens: int) -> int:
        return ring_bytes(self._constants, WARPS, self._depth) + staged_bytes(
            self._inputs, WARPS, normed_tokens
        )

    def _launch(self, x: Tensor | PendingNorm, tokens: int, x_scales: Tensor | None = None) -> Tensor:
        target, normed = self._target, isinstance(x, PendingNorm)
        by_group = bool(self._constants["FP4"]) and tokens == 1
        # Attention takes over half of an SM, so the projection before it takes less: just over a third.
        room = max(self._bytes(tokens * normed), 80 * 1024) if self._before_attention else over_half(target)
        kernel = shared_kernel(
            "ops/gemm/gemv_dense.cu", **self._constants, TOP_K=1, FP8_INPUT=x_scales is not None,
            NORMED=normed, BY_GROUP=by_group, TOKENS=tokens if normed or by_group else MOST_TOKENS,
            SLICES=self._slices, DEPTH=self._depth, THREADS=32 * WARPS, REGISTERS=REGISTERS,
            SHARED_BYTES=room, LEAVES_ROOM=True,
        )  # fmt: skip
        output = torch.empty(tokens, self._outputs, dtype=target.dtype, device=target.device)
        kernel((self._ctas, min(tokens, 1)), *norm_arguments(x), x_scales, tokens, *self._weights, output)
        return output
