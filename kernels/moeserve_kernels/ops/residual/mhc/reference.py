"""A residual of several streams, mixed by weights that the streams themselves give, in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target


@dataclass(frozen=True)
class MhcSpec:
    """Of n streams it makes (2 + n) * n logits: to read them, to write to them, and to carry each to each."""

    streams: int
    weight: Tensor  # [logits, streams * channels] float32, applied to the streams at a mean square of 1
    scale: Tensor  # [logits]
    bias: Tensor  # [logits]
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's balancing

    @property
    def channels(self) -> int:
        return self.weight.shape[1] // self.streams


class MhcUpdate(NamedTuple):
    """A sublayer's output, with the mix that was made for that sublayer."""

    output: Tensor  # [tokens, channels]
    mix: Tensor  # [tokens, 2 + n, n] float32: read weights, write weights, and what stream i gives stream j


class Mhc(Kernel[MhcSpec]):
    capturable = True

    def __init__(self, spec: MhcSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(
        self, streams: Tensor, update: MhcUpdate | None, reading: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Apply `update` to `streams` [tokens, n, channels] in place. Gives a sublayer's input and mix.

        The input is read with the new mix, or with the mix `reading` if there is one.
        """
        if update:
            self.apply(streams, update)
        mix = self._mix(streams.flatten(1).float())
        weights = (mix if reading is None else reading)[:, 0, :, None]
        return (weights * streams.float()).sum(dim=1).to(streams.dtype), mix

    def apply(self, streams: Tensor, update: MhcUpdate) -> None:
        written = update.mix[:, 1, :, None] * update.output[:, None].float()
        streams.copy_(written + update.mix[:, 2:].mT @ streams.float())

    def _mix(self, flat: Tensor) -> Tensor:
        spec = self.spec
        unit = flat * torch.rsqrt(flat.square().mean(dim=1, keepdim=True) + spec.norm_eps)
        logits = (unit @ spec.weight.T * spec.scale + spec.bias).unflatten(1, (-1, spec.streams))
        carry = logits[:, 2:].softmax(dim=2) + spec.eps
        for step in range(2 * spec.rounds - 1):  # columns first and last
            carry = carry / (carry.sum(dim=1 + step % 2, keepdim=True) + spec.eps)
        return torch.cat((logits[:, :1].sigmoid() + spec.eps, 2 * logits[:, 1:2].sigmoid(), carry), dim=1)
