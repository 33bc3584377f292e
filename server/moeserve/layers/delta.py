"""The gated delta net with its projections and its state."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from moeserve.errors import StartupError
from moeserve.layers.batch import Batch
from moeserve.layers.builder import Builder
from moeserve.layers.caches import SlotPool
from moeserve.layers.linear import linear
from moeserve.layers.regrouping import deinterleave
from moeserve.parallel.mesh import Group
from moeserve_kernels.delta import DELTA, DeltaSpec
from moeserve_kernels.rows import Rows
from moeserve_kernels.weights import Weight


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    gate: Literal["silu", "sigmoid"]
    interleaved: bool  # its projections are stored together, key head by key head

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def shares(self, group: Group) -> list[slice]:
        """This rank's queries, keys and values, among all three side by side."""
        if self.key_heads % group.size:
            sizes = ", ".join(str(n) for n in range(1, self.key_heads + 1) if self.key_heads % n == 0)
            raise StartupError(
                f"{self.key_heads} delta-net key heads cannot split over {group.size} ranks: "
                f"--tensor-parallel-size may be {sizes}."
            )
        own = zip(accumulate(self.widths, initial=0), map(group.share, self.widths), strict=False)
        return [slice(first + share.start, first + share.stop) for first, share in own]


class GatedDeltaNet:
    def __init__(self, build: Builder, channels: int, shape: DeltaShape, eps: float) -> None:
        self.group = group = build.meshes.tensor
        shares, heads, values = shape.shares(group), shape.value_heads, shape.widths[2]
        qkvz, ba = (_interleaved if shape.interleaved else _separate)(build, channels, shape)
        # Checkpoints quantise the first and leave the second, so they are two products.
        self.qkvz_proj, self.ba_proj = linear(build, *qkvz), linear(build, *ba)
        self.out_proj = linear(build, build.weight("out_proj", channels, values, columns=group.share(values)))
        taps = build.tensor("conv1d.weight", sum(shape.widths), 1, shape.taps)[:, 0]
        spec = DeltaSpec(
            key_heads=shape.key_heads // group.size,
            key_dim=shape.key_dim,
            taps=torch.cat([taps[share] for share in shares]).T.contiguous(),
            rates=build.tensor("A_log", heads, rows=group.share(heads)).exp(),
            biases=build.tensor("dt_bias", heads, rows=group.share(heads)).clone(),
            norm=build.tensor("norm.weight", shape.value_dim),
            eps=eps,
            gate=shape.gate,
            drafts=build.max_drafts,
            output_format=self.out_proj.input_format,
        )
        self.net = build.kernel(DELTA, spec)
        self.state = build.declare(SlotPool(build.name("state"), (spec.slot_size,), torch.float32))
        self.input_format = self.qkvz_proj.input_format

    def __call__(self, x: Rows, batch: Batch) -> Tensor:
        mixed = self.net(self.qkvz_proj(x), self.ba_proj(x), batch.caches[self.state], batch)
        return self.group.all_reduce(self.out_proj(mixed))


def _separate(build: Builder, channels: int, shape: DeltaShape) -> tuple[list[Weight], list[Weight]]:
    group, heads, values = build.meshes.tensor, shape.value_heads, shape.widths[2]
    qkv = [build.weight("in_proj_qkv", sum(shape.widths), channels, rows) for rows in shape.shares(group)]
    z = build.weight("in_proj_z", values, channels, group.share(values))
    return [*qkv, z], [build.weight(f"in_proj_{name}", heads, channels, group.share(heads)) for name in "ba"]


def _interleaved(build: Builder, channels: int, shape: DeltaShape) -> tuple[list[Weight], list[Weight]]:
    def parts(name: str, *sizes: int) -> list[Weight]:
        rows = build.meshes.tensor.share(shape.key_heads, sum(sizes))
        return deinterleave(build.weight(name, shape.key_heads * sum(sizes), channels, rows), sizes)

    sharing = shape.value_heads // shape.key_heads
    keys, values = shape.key_dim, sharing * shape.value_dim
    return parts("in_proj_qkvz", keys, keys, values, values), parts("in_proj_ba", sharing, sharing)
