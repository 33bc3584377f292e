"""Launches the CUDA attention kernels on Hopper. Decodes that theirs does not cover go through Triton's."""

from functools import cache, partial

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer
from moeserve_kernels.formats.paging import Decodes, PagedBatch
from moeserve_kernels.ops.attention.gqa.reference import AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_attention import AttentionTile, HeadRuns, TritonAttention
from moeserve_kernels.runtime.cuda.launch import SHARED_GRAIN, CudaKernel, hopper_refusal, shared_bytes_each

PREFILL_ROWS = 128
PART_BYTES = 4288
# Up to this many decodes, one block on a multiprocessor is quicker than two.
FEW_DECODES = 8

# Layers of one shape share their kernels.
_kernel = cache(CudaKernel)


class HopperAttention(TritonAttention):
    name = "hopper"

    def __init__(self, spec: AttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        if self.output_format and self.output_format.group != 128:
            self.output_format = None
        shared = {
            "HEADS": spec.heads,
            "KV_HEADS": spec.kv_heads,
            "PAGE": spec.page_size,
            "SCALE": self._scale,
            "FP8_OUTPUT": self.output_format is not None,
            "POWER_OF_TWO": bool(self.output_format and self.output_format.power_of_two),
        }
        self._prefill = _kernel(
            "ops/attention/gqa/hopper_prefill.cu",
            **shared,
            DIM=spec.head_dim,
            THREADS=384,
            SHARED_BYTES=target.shared_memory,
        )
        decode = partial(
            _kernel,
            "ops/attention/gqa/hopper_decode.cu",
            **shared,
            ROTARY=spec.rope.dims if spec.rope else 0,
            NORMED=spec.qk_norms is not None,
            EPS=float(spec.eps),
            PART_BYTES=PART_BYTES,
            THREADS=160,
        )
        half = shared_bytes_each(target.shared_memory, 2)
        # By blocks on a multiprocessor. Taking just over half keeps lone blocks from pairing up on one.
        self._decode_kernels = {1: decode(SHARED_BYTES=half + SHARED_GRAIN), 2: decode(SHARED_BYTES=half)}
        self._merge = _kernel(
            "ops/attention/gqa/hopper_merge.cu", **shared, PART_BYTES=PART_BYTES, THREADS=128, SHARED_BYTES=0
        )
        plain_rope = not spec.rope or not (spec.rope.interleaved or spec.rope.dims % 16)
        self._fuses_decode = spec.head_dim == 128 and plain_rope and not target.deterministic

    @classmethod
    def refusal(cls, spec: AttentionSpec, target: Target) -> str | None:
        if reason := hopper_refusal(target):
            return reason
        if spec.kv_scales or spec.local_chunk:
            return "needs a BF16 cache and full attention"
        if spec.head_dim < 64 or spec.page_size < 16:
            return "needs heads of at least 64 channels and pages of at least 16 tokens"
        return super().refusal(spec, target)

    def _attend_step(
        self,
        qkv: Tensor,
        cache: Tensor,
        batch: PagedBatch,
        output: ActivationBuffer,
        skip_decodes: bool = False,
    ) -> None:
        if self._fuses_decode and batch.decodes:
            self._fused_decode(qkv, cache, batch.page_table, batch.decodes, output)
        if batch.chunks or not self._fuses_decode:
            super()._attend_step(qkv, cache, batch, output, skip_decodes=self._fuses_decode)

    def _fused_decode(
        self, qkv: Tensor, cache: Tensor, table: Tensor, decodes: Decodes, output: ActivationBuffer
    ) -> None:
        resident = 1 if len(decodes.slots) <= FEW_DECODES else 2
        blocks = resident * self.target.num_sms
        angles = self.spec.rope.table if self.spec.rope else None
        parts = torch.empty(2 * blocks * PART_BYTES, dtype=torch.uint8, device=qkv.device)
        step = decodes.lengths, len(decodes.slots), decodes.width, parts, output.tensors[0], output.scales
        self._decode_kernels[resident](
            (blocks, 1), *step, qkv, qkv.stride(0), cache, table, table.stride(0), decodes.slots, angles,
            self._norms,
        )  # fmt: skip
        self._merge((blocks, 1), *step)

    def _attend_runs(
        self,
        queries: Tensor,
        cache: Tensor,
        table: Tensor,
        runs: HeadRuns,
        tile: AttentionTile,
        output: ActivationBuffer,
    ) -> None:
        blocks = runs.blocks(self._sharing, PREFILL_ROWS)
        self._prefill(
            (min(blocks * self.spec.kv_heads, self.target.num_sms), 1),
            queries, cache, table, table.stride(0), *runs.arguments, blocks, output.tensors[0], output.scales,
        )  # fmt: skip
