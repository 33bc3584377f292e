"""A residual of several streams."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from moeserve.layers.builder import Builder
from moeserve_kernels.ops.residual.mhc import MHC, Mhc, MhcSpec, MhcUpdate


@dataclass(frozen=True)
class MhcShape:
    count: int
    hidden_size: int
    norm_eps: float
    eps: float
    rounds: int

    def mixer(self, build: Builder, name: str) -> Mhc:
        """The mixer before a sublayer. Its three kinds of logit have one scale each."""
        n = self.count
        weight = build.tensor(f"{name}_fn", (2 + n) * n, n * self.hidden_size)
        scale = build.tensor(f"{name}_scale", 3)
        scales = torch.cat([part.expand(size) for part, size in zip(scale, (n, n, n * n), strict=True)])
        return self._build(build, weight, scales, build.tensor(f"{name}_base", len(weight)))

    def reader(self, build: Builder, name: str) -> Mhc:
        """A mixer that only reads the streams, after the last sublayer."""
        n = self.count
        weight = build.tensor(f"{name}_fn", n, n * self.hidden_size)
        scale, bias = build.tensor(f"{name}_scale", 1).expand(n), build.tensor(f"{name}_base", n)
        return self._build(build, weight, scale, bias)

    def blank(self, build: Builder) -> Mhc:
        """A mixer without weights, for reading the streams with a mix made earlier."""
        nothing = torch.zeros(0, self.count * self.hidden_size, device=build.target.device)
        return self._build(build, nothing, nothing[:, 0], nothing[:, 0])

    def _build(self, build: Builder, weight: Tensor, scale: Tensor, bias: Tensor) -> Mhc:
        short = (2 + self.count) * self.count - len(weight)
        padded = pad(weight, (0, 0, 0, short)), pad(scale, (0, short)), pad(bias, (0, short))
        return build.kernel(MHC, MhcSpec(self.count, *padded, self.norm_eps, self.eps, self.rounds))


class Streams:
    """The residual of one forward pass. Each write waits for the next read, which applies it on the way."""

    def __init__(self, embedded: Tensor, count: int, lagging: bool) -> None:
        """If `lagging`, a sublayer reads with the mix made for the one before; the first reads stream 0."""
        self._streams = embedded[:, None].repeat(1, count, 1)
        self._mix = embedded.new_zeros(len(embedded), 2 + count, count, dtype=torch.float32)
        self._mix[:, 0, 0].fill_(1)
        self._lagging = lagging
        self._update: MhcUpdate | None = None

    def read(self, mixer: Mhc) -> Tensor:
        merged, self._mix = mixer(self._streams, self._update, self._mix if self._lagging else None)
        self._update = None
        return merged

    def write(self, output: Tensor) -> None:
        self._update = MhcUpdate(output, self._mix)

    def settled(self, mixer: Mhc) -> Tensor:
        """The streams themselves, [tokens, count, channels], which the caller may change in place."""
        if self._update:
            mixer.apply(self._streams, self._update)
        self._update = None
        return self._streams
