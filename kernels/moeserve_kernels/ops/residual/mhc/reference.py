"""Manifold-constrained hyper-connections in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.ops.residual.norm import Norm, NormSpec


@dataclass(frozen=True)
class MhcSpec:
    """Of n streams it makes (2 + n) * n logits: to read them, to write to them, and to carry each to each."""

    streams: int
    weight: Tensor  # [logits, streams * channels] float32, applied to the streams at a mean square of 1
    scale: Tensor  # [logits]
    bias: Tensor  # [logits]
    norm: NormSpec  # of the sublayer's input
    eps: float
    rounds: int  # of Sinkhorn's balancing
    lagging: bool = False  # a sublayer reads the streams by the mix that was made for the one before

    @property
    def channels(self) -> int:
        return self.weight.shape[1] // self.streams


def bfloat16_halves(weight: Tensor) -> Tensor:
    """The streams are exact in bfloat16, so GEMMs with these two sum to nearly float32's result."""
    rounded = weight.bfloat16()
    return torch.stack((rounded, (weight - rounded).bfloat16()))


class Mhc(Kernel[MhcSpec]):
    """A mix is float32 [tokens, 2 + n, n]: read weights, write weights, and what stream i gives stream j."""

    capturable = True

    def __init__(self, spec: MhcSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec, self._norm = spec, Norm(spec.norm, target)

    def __call__(self, streams: Tensor, output: Tensor | None, earlier: Tensor) -> tuple[Activations, Tensor]:
        """Add any `output` to `streams` [tokens, n, channels] in place, by the mix that was made for it.

        Gives the next sublayer's input and its mix.
        """
        if output is not None:
            self.add(streams, output, earlier)
        mix = self._mix(streams.flatten(1).float())
        weights = (earlier if self.spec.lagging else mix)[:, 0, :, None]
        return self._norm((weights * streams.float()).sum(dim=1).to(streams.dtype)), mix

    def read(
        self, streams: Tensor, output: Tensor | None, earlier: Tensor
    ) -> tuple[Activations, Callable[[], Tensor]]:
        """The same, but the mix is left to a function, which must be called before `streams` change."""
        normed, mix = self(streams, output, earlier)
        return normed, lambda: mix

    def add(self, streams: Tensor, output: Tensor, mix: Tensor) -> None:
        streams.copy_(mix[:, 1, :, None] * output[:, None].float() + mix[:, 2:].mT @ streams.float())

    def _mix(self, flat: Tensor) -> Tensor:
        spec = self.spec
        unit = flat * torch.rsqrt(flat.square().mean(dim=1, keepdim=True) + spec.norm.eps)
        logits = (unit @ spec.weight.T * spec.scale + spec.bias).unflatten(1, (-1, spec.streams))
        carry = logits[:, 2:].softmax(dim=2) + spec.eps
        for step in range(2 * spec.rounds - 1):  # columns first and last
            carry = carry / (carry.sum(dim=1 + step % 2, keepdim=True) + spec.eps)
        return torch.cat((logits[:, :1].sigmoid() + spec.eps, 2 * logits[:, 1:2].sigmoid(), carry), dim=1)
