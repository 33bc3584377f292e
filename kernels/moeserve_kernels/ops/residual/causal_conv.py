"""A causal convolution of each channel by itself, whose inputs from earlier steps are kept in rings."""

import torch
from torch import Tensor

from moeserve_kernels.formats.runs import Runs


def ring_size(taps: int, drafts: int, dilation: int = 1) -> int:
    """With this many rows, a decode overwrites none that it reads, or that a rejected draft leaves needed."""
    return (taps - 1) * dilation + 1 + drafts


def convolve(x: Tensor, weight: Tensor, rings: Tensor, runs: Runs, dilation: int = 1) -> Tensor:
    """Float32 [tokens, channels]. It never reads the device on the host.

    `weight` is float32 [taps, channels], oldest first. `rings` is [slots, ring_size, channels].
    """
    size, total = rings.shape[1], x * weight[-1]
    for tap in range(1, len(weight)):
        back = tap * dilation
        saved = rings[runs.slots, (runs.positions - back) % size]
        earlier = torch.where((runs.before >= back)[:, None], x.roll(back, dims=0), saved)
        present = (runs.positions >= back) & (runs.slots != 0)
        total.addcmul_(earlier.masked_fill_(~present[:, None], 0), weight[-1 - tap])
    rings[runs.slots * (runs.after < size), runs.positions % size] = x.to(rings.dtype)
    return total
