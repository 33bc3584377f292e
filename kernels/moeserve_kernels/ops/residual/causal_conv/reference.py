"""A causal convolution of each channel by itself, whose inputs from earlier steps are kept in rings."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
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


@dataclass(frozen=True)
class CausalConvSpec:
    weight: Tensor  # [taps, channels] float32, oldest first
    dilation: int
    drafts: int = 0  # the most that a decode carries


class CausalConv(Kernel[CausalConvSpec]):
    capturable = True

    def __init__(self, spec: CausalConvSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, total: Tensor, skip: Tensor, x: Tensor, rings: Tensor, runs: Runs) -> None:
        """Add `skip` and silu(convolution of `x`) to `total`. All three are [tokens, channels]."""
        total += silu(convolve(x, self.spec.weight, rings, runs, self.spec.dilation)).add_(skip)
