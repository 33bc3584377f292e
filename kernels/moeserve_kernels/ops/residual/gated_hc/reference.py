"""Gated hyper-connections in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Format, in_format
from moeserve_kernels.ops.residual.norm.reference import rms_norm


@dataclass(frozen=True)
class GatedHcSpec:
    weight: Tensor  # [streams, channels] float32: of each stream's RMSNorm
    eps: float
    up: Tensor  # [streams * channels, rank]: to the gates
    output_format: Fp8Format | None = None


class GatedUpdate(NamedTuple):
    """A sublayer's output. Each stream takes 2 * sigmoid(its logit) of it."""

    values: Tensor  # [tokens, channels]
    logits: Tensor  # [tokens, streams]; may be a slice of wider rows

    def add_to(self, streams: Tensor) -> None:
        streams.copy_(streams + 2 * self.logits.float().sigmoid()[..., None] * self.values[:, None])


class GatedHc(Kernel[GatedHcSpec]):
    capturable = True

    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec
        self.output_format = spec.output_format if target.quantize_activations else None

    def normalize(self, streams: Tensor, update: GatedUpdate | None = None) -> Tensor:
        """Add any update to [tokens, streams, channels] in place. Gives the normalised streams, flattened."""
        if update:
            update.add_to(streams)
        return rms_norm(streams, self.spec.weight, self.spec.eps).flatten(1).to(streams.dtype)

    def merge(self, normed: Tensor, low: Tensor) -> Activations:
        """The sum over streams of normed * sigmoid(up(silu(low))). `low` may be a slice of wider rows."""
        logits = silu(low) @ self.spec.up.to(low.dtype).T
        gated = (normed * logits.float().sigmoid()).unflatten(1, self.spec.weight.shape)
        return in_format(gated.sum(dim=1).to(normed.dtype), self.output_format)
