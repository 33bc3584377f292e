"""Random weights for latent attention, tiny or at DeepSeek-V3's own widths."""

import torch

from moeserve_kernels.mla import MlaSpec
from moeserve_kernels.operation import probe_rows
from moeserve_kernels.rope import Rope


def random_rope(device, dims, positions, interleaved=True):
    frequencies = 1e4 ** -(torch.arange(0, dims, 2, device=device) / dims)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return Rope(torch.cat((angles.cos(), angles.sin()), dim=1), interleaved)


def mla_spec(target, heads=128, head_dim=128, rank=512, rope=64, positions=512, interleaved=True, **more):
    return MlaSpec(
        expansion=probe_rows(target, heads, 2 * head_dim, rank, seed=100) * rank**-0.5,
        key_dim=head_dim,
        rope=random_rope(target.device, rope, positions, interleaved),
        latent_norm=1 + 0.1 * probe_rows(target, rank, seed=101).float(),
        eps=1e-6,
        scale=2 * (head_dim + rope) ** -0.5,
        **{"page_size": 16} | more,
    )
