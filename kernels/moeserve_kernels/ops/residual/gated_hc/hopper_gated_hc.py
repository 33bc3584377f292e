"""Gated hyper-connections with one CUDA kernel for the up projection and the merge of few tokens."""

from functools import cache

from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHcSpec
from moeserve_kernels.ops.residual.gated_hc.triton_gated_hc import TritonGatedHc
from moeserve_kernels.runtime.cuda.launch import CudaKernel, hopper_refusal

FEW_TOKENS = 64

_kernel = cache(CudaKernel)


class HopperGatedHc(TritonGatedHc):
    name = "hopper"

    @classmethod
    def refusal(cls, spec: GatedHcSpec, target: Target) -> str | None:
        (streams, channels), rank = spec.weight.shape, spec.up.shape[1]
        if streams != 4 or channels % 16 or rank % 64 or rank > 512:
            return "needs 4 streams, and a rank that is a multiple of 64 up to 512"
        return hopper_refusal(target)

    def merge(self, normed: Tensor, low: Tensor) -> Activations:
        """A few tokens' rows are left for the next GEMM to quantise, since a block holds no whole group."""
        (tokens, rank), channels = low.shape, self.spec.weight.shape[1]
        if tokens > FEW_TOKENS and not self.target.deterministic:
            return super().merge(normed, low)
        merge = _kernel(
            "ops/residual/gated_hc/gated_merge.cu", CHANNELS=channels, RANK=rank, THREADS=128,
            SHARED_BYTES=16 * rank + 2560,
        )  # fmt: skip
        merged = normed.new_empty(tokens, channels)
        merge(
            (channels // 16, min(-(-tokens // 8), 2)),
            normed,
            low,
            low.stride(0),
            self.spec.up,
            merged,
            tokens,
        )
        return merged
