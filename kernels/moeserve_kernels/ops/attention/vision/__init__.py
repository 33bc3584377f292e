"""A vision tower's attention: RoPE, and then every patch of one image attends to all of them."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows, worst_row_error
from moeserve_kernels.ops.attention.vision.hopper_vision import HopperVisionAttention
from moeserve_kernels.ops.attention.vision.reference import Patches, VisionAttention, VisionAttentionSpec

__all__ = ["VISION_ATTENTION", "Patches", "VisionAttention", "VisionAttentionSpec"]


def _probe(attend: VisionAttention, spec: VisionAttentionSpec) -> list[Tensor]:
    def run(patches: int, first: int) -> Tensor:
        angles = 3 * probe_rows(attend.target, patches, spec.dim // 2, seed=1).float()
        qkv = probe_rows(attend.target, patches, 3 * spec.heads * spec.dim)
        output = qkv.new_empty(patches - first, spec.heads * spec.dim)
        attend(attend.rotate(qkv, torch.complex(angles.cos(), angles.sin())), range(first, patches), output)
        return output.float()

    return [run(4, 0), run(128, 0), run(700, 432)]


VISION_ATTENTION = Operation(
    "vision attention",
    (HopperVisionAttention,),
    VisionAttention,
    lambda spec: f"{spec.heads}x{spec.dim}",
    _probe,
    worst_row_error,
)
