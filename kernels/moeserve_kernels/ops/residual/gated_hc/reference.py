"""Gated hyper-connections in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format
from moeserve_kernels.ops.residual.norm.reference import rms_norm

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class GatedHcSpec:
    weight: Tensor  # [streams, channels] float32: of each stream's RMSNorm
    eps: float
    down: Tensor  # [rank + 8 or rank, streams * channels]: to `up`'s inputs, then to any logits
    up: Tensor  # [streams * channels, rank]: to the gates
    output_format: Fp8Format | None = None

    @property
    def rank(self) -> int:
        return self.up.shape[1]


class GatedUpdate(NamedTuple):
    """A sublayer's output. Each stream takes 2 * sigmoid(its logit) of it."""

    values: Tensor  # [tokens, channels]
    logits: Tensor  # [tokens, streams or more]; may be a slice of wider rows

    def add_to(self, streams: Tensor) -> None:
        shares = 2 * self.logits[:, : streams.shape[1], None].float().sigmoid()
        streams.copy_(streams + shares * self.values[:, None])


class GatedRead(NamedTuple):
    streams: Tensor  # with the update in them
    merged: Activations  # the next sublayer's input
    logits: Tensor  # for that sublayer's `GatedUpdate`


class GatedHc(Kernel[GatedHcSpec]):
    capturable = True

    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None

    def __call__(self, streams: Tensor, update: GatedUpdate | None, down: Projection) -> GatedRead:
        """`streams` may be overwritten. `down` multiplies by the spec's, unless the kernel fuses that."""
        normed = self.normalize(streams, update)
        low = down(normed)
        return GatedRead(streams, self.merge(normed, low), low[:, self.spec.rank :])

    def normalize(self, streams: Tensor, update: GatedUpdate | None = None) -> Tensor:
        """Add any update to [tokens, streams, channels] in place. Gives the normalised streams, flattened."""
        if update:
            update.add_to(streams)
        return rms_norm(streams, self.spec.weight, self.spec.eps).flatten(1).to(streams.dtype)

    def merge(self, normed: Tensor, low: Tensor) -> Activations:
        """The sum over streams of normed * sigmoid(up(silu(low))). `low` has all of `down`'s outputs."""
        logits = silu(low[:, : self.spec.rank]) @ self.spec.up.to(low.dtype).T
        gated = (normed * logits.float().sigmoid()).unflatten(1, self.spec.weight.shape)
        return in_format(gated.sum(dim=1).to(normed.dtype), self.output_format)
