"""A vision tower's attention in plain torch."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target

# cuDNN's attention is left out, since it takes tens of milliseconds to plan for each new size of image.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class VisionAttentionSpec:
    heads: int
    dim: int


class VisionAttention(Kernel[VisionAttentionSpec]):
    capturable = True

    def __init__(self, spec: VisionAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, qkv: Tensor, phases: Tensor) -> Tensor:
        """`qkv` is [patches, 3 * heads * dim], and is overwritten.

        `phases` is complex64 [patches, dim / 2], and turns each pair of adjacent channels.
        """
        qkv = qkv.view(len(qkv), 3, self.spec.heads, self.spec.dim)
        pairs = qkv[:, :2].unflatten(-1, (-1, 2))
        pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()).mul_(phases[:, None, None])))
        with sdpa_kernel(BACKENDS):
            mixed = scaled_dot_product_attention(*qkv.permute(1, 2, 0, 3)[:, None])
        return mixed[0].transpose(0, 1).flatten(1)
