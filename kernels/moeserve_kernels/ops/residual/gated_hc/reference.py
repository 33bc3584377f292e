"""Gated hyper-connections in plain torch."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.residual.norm.reference import rms_norm


@dataclass(frozen=True)
class GatedHcSpec:
    gains: Tensor  # [streams, channels] float32: of each stream's RMSNorm
    eps: float
    down: Tensor  # [rank + streams, streams * channels]: to the gate's rank, then to the write logits
    up: Tensor  # [streams * channels, rank]

    @property
    def rank(self) -> int:
        return self.up.shape[1]


def add_gated(streams: Tensor, output: Tensor, logits: Tensor) -> None:
    """Each stream takes 2 * sigmoid(its logit) of a sublayer's output."""
    streams.copy_(streams + 2 * logits.sigmoid()[..., None] * output[:, None])


class GatedHc(Kernel[GatedHcSpec]):
    capturable = True

    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.gains, self.eps, self.rank = spec.gains, spec.eps, spec.rank
        self.down, self.up = spec.down.to(target.dtype), spec.up.to(target.dtype)

    def __call__(
        self, streams: Tensor, update: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Add any output, by its logits, to `streams` [tokens, streams, channels], which may be overwritten.

        Gives the new streams, the next sublayer's input, and the float32 logits for that one's output.
        """
        if update:
            add_gated(streams, *update)
        normed = rms_norm(streams, self.gains, self.eps).flatten(1).to(streams.dtype)
        low = normed @ self.down.T
        gates = (silu(low[:, : self.rank]) @ self.up.T).float().sigmoid()
        merged = (normed * gates).view_as(streams).sum(dim=1).to(streams.dtype)
        return streams, merged, low[:, self.rank :].float()
