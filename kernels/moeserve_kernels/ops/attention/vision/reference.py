"""A vision tower's attention in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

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


class Patches(NamedTuple):
    """An image's queries, keys and values, after RoPE."""

    qkv: Tensor  # in the kernel's own layout
    total: int


class VisionAttention(Kernel[VisionAttentionSpec]):
    capturable = True

    def __init__(self, spec: VisionAttentionSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def rotate(self, qkv: Tensor, phases: Tensor) -> Patches:
        """`phases` is complex64 [patches, dim / 2], and turns each pair of adjacent channels.

        `qkv` is [patches or more, 3 * heads * dim]. It is overwritten, and the result may be a view of it.
        """
        qkv = qkv[: len(phases)].view(len(phases), 3, self.spec.heads, self.spec.dim)
        pairs = qkv[:, :2].unflatten(-1, (-1, 2))
        pairs.copy_(torch.view_as_real(torch.view_as_complex(pairs.float()).mul_(phases[:, None, None])))
        return Patches(qkv.permute(1, 2, 0, 3), len(phases))

    def __call__(self, patches: Patches, queries: range, output: Tensor) -> None:
        """Fill the first rows of `output`, one for each of the `queries`. They start at a multiple of 8."""
        query, key, value = patches.qkv[:, None]
        with sdpa_kernel(BACKENDS):
            mixed = scaled_dot_product_attention(query[:, :, queries.start : queries.stop], key, value)
        output[: len(queries)].unflatten(1, (self.spec.heads, -1)).copy_(mixed[0].transpose(0, 1))
