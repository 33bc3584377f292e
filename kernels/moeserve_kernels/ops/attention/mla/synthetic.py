"""Random weights for latent attention, at DeepSeek-V3's widths by default, for tests and benchmarks."""

from typing import Any

import torch

from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.mla.reference import MlaSpec


def random_rope(device: torch.device, dims: int, positions: int, interleaved: bool = True) -> Rope:
    frequencies = 1e4 ** -(torch.arange(0, dims, 2, device=device) / dims)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return Rope(torch.cat((angles.cos(), angles.sin()), dim=1), interleaved)


def mla_spec(
    target: Target, heads: int = 128, head_dim: int = 128, rank: int = 512, rope: int = 64,
    positions: int = 512, interleaved: bool = True, page_size: int = 16, key_dim: int = 0, **more: Any,
) -> MlaSpec:  # fmt: skip
    key_dim = key_dim or head_dim
    return MlaSpec(
        expansion=probe_rows(target, heads, key_dim + head_dim, rank, seed=100) * rank**-0.5,
        key_dim=key_dim,
        rope=random_rope(target.device, rope, positions, interleaved),
        latent_norm=1 + 0.1 * probe_rows(target, rank, seed=101).float(),
        eps=1e-6,
        scale=2 * (key_dim + rope) ** -0.5,
        page_size=page_size,
        **more,
    )
