"""Gated hyper-connections for few tokens in CUDA: two launches up to 8 tokens, and three up to 64."""

from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHcSpec, GatedRead, GatedUpdate, Projection
from moeserve_kernels.ops.residual.gated_hc.triton_gated_hc import TritonGatedHc
from moeserve_kernels.runtime.cuda.launch import cuda_refusal, shared_kernel

STREAMS = 4
FUSED_TOKENS, FEW_TOKENS = 8, 64
MERGED_AT_ONCE = 32


class CudaGatedHc(TritonGatedHc):
    name = "cuda"

    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        channels, rank = spec.weight.shape[1], spec.rank
        kernel = partial(
            shared_kernel, CHANNELS=channels, OUTPUTS=len(spec.down), CAPABILITY=target.capability
        )
        self._down = kernel(
            "ops/residual/gated_hc/gated_down.cu", EPS=float(spec.eps), THREADS=channels // 8,
            SHARED_BYTES=19 * channels + 512,
        )  # fmt: skip
        self._merge_partials, self._merge = (
            kernel(
                "ops/residual/gated_hc/gated_merge.cu", RANK=rank, TOKENS=tokens, FROM_PARTIALS=partials,
                THREADS=256, SHARED_BYTES=tokens * (2 * rank + 576),
            )
            for tokens, partials in ((FUSED_TOKENS, True), (MERGED_AT_ONCE, False))
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: GatedHcSpec, target: Target) -> str | None:
        streams, channels = spec.weight.shape
        if streams != STREAMS or channels % 256 or channels > 4096 or spec.rank not in range(128, 513, 64):
            return "needs 4 streams of 256 to 4,096 channels in steps of 256, and a rank of 128 to 512 in 64s"
        return cuda_refusal(target)

    def __call__(self, streams: Tensor, update: GatedUpdate | None, down: Projection) -> GatedRead:
        """A few tokens' rows are left for the next GEMM to quantise, since a CTA holds no whole group."""
        spec, (tokens, _, channels) = self.spec, streams.shape
        if tokens > FUSED_TOKENS or self.target.deterministic:
            return super().__call__(streams, update, down)
        added, normed, merged = (
            torch.empty_like(streams),
            torch.empty_like(streams),
            streams.new_empty(tokens, channels),
        )
        low = streams.new_empty(tokens, len(spec.down))
        partials = spec.weight.new_empty(STREAMS, *low.shape)
        updates = (*update, update.logits.stride(0)) if update else (None, None, 0)
        grid = STREAMS, -(-len(spec.down) // 16)
        self._down(grid, streams, *updates, tokens, spec.weight, spec.down, added, normed, partials)
        self._merge_partials((channels // 16, 1), normed, low, partials, spec.up, merged, tokens)
        return GatedRead(added, merged, low[:, spec.rank :])

    def merge(self, normed: Tensor, low: Tensor) -> Activations:
        tokens, channels = len(low), self.spec.weight.shape[1]
        if tokens > FEW_TOKENS and not self.target.deterministic:
            return super().merge(normed, low)
        merged, grid = normed.new_empty(tokens, channels), (channels // 16, -(-tokens // MERGED_AT_ONCE))
        self._merge(grid, normed, low, None, self.spec.up, merged, tokens)
        return merged
