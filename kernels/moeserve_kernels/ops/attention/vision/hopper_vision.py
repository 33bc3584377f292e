"""Launches the CUDA kernels for a vision tower's attention on Hopper."""

import math
from functools import cache

from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.attention.vision.reference import Patches, VisionAttention, VisionAttentionSpec
from moeserve_kernels.runtime.cuda.launch import CudaKernel, hopper_refusal

QUERIES, KEYS = 256, 128  # in a tile


@cache
def _kernels(spec: VisionAttentionSpec, shared_bytes: int) -> tuple[CudaKernel, CudaKernel]:
    """A tower's blocks share them."""
    shape, scale = {"HEADS": spec.heads, "DIM": spec.dim}, math.log2(math.e) / math.sqrt(spec.dim)
    pack = CudaKernel("ops/attention/vision/pack_patches.cu", **shape, THREADS=256, SHARED_BYTES=0)
    attend = CudaKernel(
        "ops/attention/vision/attend_patches.cu", **shape, KEYS=KEYS, SCALE=scale, THREADS=2 * QUERIES,
        SHARED_BYTES=shared_bytes,
    )  # fmt: skip
    return pack, attend


class HopperVisionAttention(VisionAttention):
    name = "hopper"

    def __init__(self, spec: VisionAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self._pack, self._attend = _kernels(spec, target.shared_memory)

    @classmethod
    def refusal(cls, spec: VisionAttentionSpec, target: Target) -> str | None:
        return hopper_refusal(target) or (None if spec.dim in (64, 72) else "needs heads of 64 or 72")

    def rotate(self, qkv: Tensor, phases: Tensor) -> Patches:
        spec, total = self.spec, len(phases)
        padded = total + -total % KEYS
        packed = qkv.new_empty(3, spec.heads, padded, spec.dim + -spec.dim % 16)
        self._pack((padded // 8, 3), qkv, phases, total, packed)
        return Patches(packed, total)

    def __call__(self, patches: Patches, queries: range, output: Tensor) -> None:
        grid = math.ceil(len(queries) / QUERIES), self.spec.heads
        self._attend(grid, patches.qkv, patches.total, queries.start, len(queries), output)
