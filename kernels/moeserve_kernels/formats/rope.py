"""Rotary position embedding, as the kernels that fuse it take it."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rope:
    table: Tensor  # [positions, dims] float32: the cosines of a position, then its sines
    interleaved: bool = False  # pairs are adjacent channels, not one from each half

    @property
    def dims(self) -> int:
        return self.table.shape[1]

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """The reference: turn the first `dims` channels of [tokens, heads, channels], in float32."""
        cos, sin = self.table[positions, None].chunk(2, dim=-1)
        turning, rest = x[..., : self.dims].float(), x[..., self.dims :].float()
        a, b = (turning[..., 0::2], turning[..., 1::2]) if self.interleaved else turning.chunk(2, dim=-1)
        pairs = torch.stack((a * cos - b * sin, b * cos + a * sin), dim=-1 if self.interleaved else -2)
        return torch.cat((pairs.flatten(-2), rest), dim=-1)
