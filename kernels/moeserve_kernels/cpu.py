"""What the CPU's kernels share."""

import torch


def best_dtype() -> torch.dtype:
    """The activation type in which this CPU multiplies fastest."""
    return torch.bfloat16 if torch.cpu._is_amx_tile_supported() else torch.float32
