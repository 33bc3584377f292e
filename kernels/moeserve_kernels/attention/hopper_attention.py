"""Attention on Hopper: prompts go through a CUDA kernel, the rest through the Triton ones."""

from functools import cache

from torch import Tensor

from moeserve_kernels.attention.reference import AttentionSpec
from moeserve_kernels.attention.triton_attention import AttentionTile, Runs, TritonAttention
from moeserve_kernels.cuda.launch import CudaKernel, hopper_refusal
from moeserve_kernels.rows import RowsBuffer
from moeserve_kernels.target import Target

ROWS = 128

# Layers of one shape share their kernel.
_kernel = cache(CudaKernel)


class HopperAttention(TritonAttention):
    name = "hopper"

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and self.output_format.group != 128:
            self.output_format = None
        self._prefill = _kernel(
            "attention/hopper_prefill.cu",
            HEADS=spec.heads,
            KV_HEADS=spec.kv_heads,
            DIM=spec.head_dim,
            PAGE=spec.page_size,
            SCALE=self._scale,
            FP8_OUTPUT=self.output_format is not None,
            POWER_OF_TWO=bool(self.output_format and self.output_format.power_of_two),
            THREADS=384,
            SHARED_BYTES=target.shared_memory,
        )

    @classmethod
    def refusal(cls, spec: AttentionSpec, target: Target) -> str | None:
        if reason := hopper_refusal(target):
            return reason
        if spec.kv_scales or spec.local_chunk:
            return "needs a BF16 cache and full attention"
        if spec.head_dim < 64 or spec.page_size < 16:
            return "needs heads of at least 64 channels and pages of at least 16 tokens"
        return super().refusal(spec, target)

    def _attend_runs(
        self,
        queries: Tensor,
        cache: Tensor,
        table: Tensor,
        runs: Runs,
        tile: AttentionTile,
        output: RowsBuffer,
    ) -> None:
        blocks = runs.blocks(self._sharing, ROWS)
        self._prefill(
            (min(blocks * self.spec.kv_heads, self.target.multiprocessors), 1),
            queries, cache, table, table.stride(0), *runs.arguments, blocks,
            output.plain, output.values, output.scales,
        )  # fmt: skip
