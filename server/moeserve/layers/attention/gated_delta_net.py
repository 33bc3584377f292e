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
from moeserve.layers.deinterleave import deinterleave
from moeserve.layers.joint_linear import JointLinear
from moeserve.layers.linear import linear
from moeserve.parallel.mesh import Group
from moeserve_kernels.formats.activations import Activations
from moeserve_kernels.formats.weights import Weight
from moeserve_kernels.ops.gated_delta_net import DELTA_NET, DeltaNetSpec


@dataclass(frozen=True)
class DeltaNetShape:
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
        own = zip(accumulate(self.widths, initial=0), map(group.shard, self.widths), strict=False)
        return [slice(first + share.start, first + share.stop) for first, share in own]


class GatedDeltaNet:
    def __init__(self, build: Builder, hidden_size: int, shape: DeltaNetShape, eps: float) -> None:
        self.group = group = build.meshes.tensor
        shares, heads, values = shape.shares(group), shape.value_heads, shape.widths[2]
        qkvz, ba = (_interleaved if shape.interleaved else _separate)(build, hidden_size, shape)
        self.in_proj = JointLinear(build, qkvz, ba)
        self.out_proj = linear(
            build, build.weight("out_proj", hidden_size, values, columns=group.shard(values))
        )
        taps = build.tensor("conv1d.weight", sum(shape.widths), 1, shape.taps)[:, 0]
        spec = DeltaNetSpec(
            key_heads=shape.key_heads // group.size,
            key_dim=shape.key_dim,
            taps=torch.cat([taps[share] for share in shares]).T.contiguous(),
            rates=build.tensor("A_log", heads, rows=group.shard(heads)).exp(),
            biases=build.tensor("dt_bias", heads, rows=group.shard(heads)).clone(),
            norm=build.tensor("norm.weight", shape.value_dim),
            eps=eps,
            gate=shape.gate,
            drafts=build.max_drafts,
            output_format=self.out_proj.input_format,
        )
        self.net = build.kernel(DELTA_NET, spec)
        self.state = build.declare(SlotPool(build.name("state"), (self.net.slot_size,), torch.float32))
        self.input_format = self.in_proj.input_format

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        qkvz, ba = self.in_proj(x)
        mixed = self.net(qkvz, ba, batch.caches[self.state], batch, batch.snapshots.get(self.state))
        return self.out_proj(mixed)


def _separate(build: Builder, hidden_size: int, shape: DeltaNetShape) -> tuple[list[Weight], list[Weight]]:
    group, heads, values = build.meshes.tensor, shape.value_heads, shape.widths[2]
    qkv = [build.weight("in_proj_qkv", sum(shape.widths), hidden_size, rows) for rows in shape.shares(group)]
    z = build.weight("in_proj_z", values, hidden_size, group.shard(values))
    return [*qkv, z], [
        build.weight(f"in_proj_{name}", heads, hidden_size, group.shard(heads)) for name in "ba"
    ]


def _interleaved(build: Builder, hidden_size: int, shape: DeltaNetShape) -> tuple[list[Weight], list[Weight]]:
    def parts(name: str, *sizes: int) -> list[Weight]:
        rows = build.meshes.tensor.shard(shape.key_heads, sum(sizes))
        return deinterleave(build.weight(name, shape.key_heads * sum(sizes), hidden_size, rows), sizes)

    sharing = shape.value_heads // shape.key_heads
    keys, values = shape.key_dim, sharing * shape.value_dim
    return parts("in_proj_qkvz", keys, keys, values, values), parts("in_proj_ba", sharing, sharing)
