"""Qwen4's hyper-connections: several streams, which each sublayer reads through a low-rank gate."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeserve.layers.builder import Builder
from moeserve.layers.decoder import Residual
from moeserve_kernels.ops.residual.gated_hc import GATED_HC, GatedHcSpec, add_gated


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

    def __init__(self, build: Builder, shape: GatedHcShape, writes: bool = True) -> None:
        width, dtype = shape.count * shape.hidden_size, build.target.dtype
        down = build.tensor("input_mix_weight_down.weight", shape.rank, width, dtype=dtype)
        write = down.new_zeros(shape.count, width)
        if writes:
            write = build.tensor("block_inject_weight.weight", shape.count, width, dtype=dtype)
        up = build.weight("input_mix_weight_up", width, shape.rank).dequantize().to(dtype)
        # Everything that reads the norm divides by the number of streams, so the norm does it.
        gains = shape.gains(build, "hc_norm") / shape.count
        self.kernel = build.kernel(GATED_HC, GatedHcSpec(gains, shape.eps, torch.cat((down, write)), up))

    def __call__(self, residual: Residual, output: Tensor | None) -> Tensor:
        update = None if output is None or residual.mix is None else (output, residual.mix)
        residual.streams, merged, residual.mix = self.kernel(residual.streams, update)
        return merged

    def add(self, residual: Residual, output: Tensor) -> None:
        assert residual.mix is not None
        add_gated(residual.streams, output, residual.mix)
