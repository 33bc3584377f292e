"""A vision tower's attention: RoPE, and then every patch of one image attends to all of them."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows, worst_row_error
from moeserve_kernels.ops.attention.vision.reference import VisionAttention, VisionAttentionSpec
from moeserve_kernels.ops.attention.vision.triton_vision import TritonVisionAttention

__all__ = ["VISION_ATTENTION", "VisionAttention", "VisionAttentionSpec"]


def _probe(attend: VisionAttention, spec: VisionAttentionSpec) -> list[Tensor]:
    def run(patches: int) -> Tensor:
        angles = 3 * probe_rows(attend.target, patches, spec.dim // 2, seed=1).float()
        qkv = probe_rows(attend.target, patches, 3 * spec.heads * spec.dim)
        return attend(qkv, torch.complex(angles.cos(), angles.sin())).float()

    return [run(patches) for patches in (4, 128, 300)]


VISION_ATTENTION = Operation(
    "vision attention",
    (TritonVisionAttention,),
    VisionAttention,
    lambda spec: f"{spec.heads}x{spec.dim}",
    _probe,
    worst_row_error,
)
