"""Qwen4's hyper-connections: several streams, which each sublayer reads through a low-rank gate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Residual
from moeserve.layers.linear import linear
from moeserve_kernels.formats.activations import Activations, Fp8Format
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedHcSpec, GatedUpdate

ALIGNED_ROWS = 8  # the fast GEMMs need outputs in multiples of this


@dataclass(frozen=True)
class GatedHcShape:
    count: int
    hidden_size: int
    rank: int
    eps: float

    def gains(self, build: Builder, name: str) -> Tensor:
        """[count, channels]: what the norm of this name multiplies each stream by."""
        return 1 + build.tensor(f"{name}.weight", self.count * self.hidden_size).view(self.count, -1)


class GatedConnection:
    """Its `mix` is the logits by which the streams will take the sublayer's output."""

    def __init__(
        self, build: Builder, shape: GatedHcShape, feeds: Fp8Format | None = None, writes: bool = True
    ) -> None:
        width, dtype = shape.count * shape.hidden_size, build.target.dtype
        # Everything that reads the norm divides by the number of streams, so the norm does it.
        gains = shape.gains(build, "hc_norm") / shape.count
        up = build.weight("input_mix_weight_up", width, shape.rank).dequantize().to(dtype)
        down = [build.tensor("input_mix_weight_down.weight", shape.rank, width, dtype=dtype)]
        if writes:
            down.append(build.tensor("block_inject_weight.weight", shape.count, width, dtype=dtype))
        down.append(down[0].new_zeros(-sum(map(len, down)) % ALIGNED_ROWS, width))
        spec = GatedHcSpec(gains, shape.eps, torch.cat(down), up, feeds)
        self.kernel, self.down = build.kernel(GATED_HC, spec), linear(build, DenseWeight(spec.down))

    def __call__(self, residual: Residual, output: Tensor | None) -> Activations:
        update = None if output is None else _update(residual, output)
        residual.streams, merged, residual.mix = self.kernel(residual.streams, update, self.down)
        return merged

    def add(self, residual: Residual, output: Tensor) -> None:
        self.kernel.normalize(residual.streams, _update(residual, output))  # for its fused sum


def _update(residual: Residual, output: Tensor) -> GatedUpdate:
    assert residual.mix is not None
    return GatedUpdate(output, residual.mix)
