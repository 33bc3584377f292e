"""Pools each group of tokens into one entry, in plain torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Kernel
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.common.planner import Planner
from moeserve_kernels.ops.attention.rotary.reference import CacheWriter, CacheWriterSpec


class CompressionPlan(NamedTuple):
    """Where a step's tokens stand in their groups. Each tensor is int32 [tokens]."""

    runs: Runs
    rows: Tensor  # of the entry that the token completes, or -1
    rope_positions: Tensor  # of its group's first token
    visible: Tensor  # how many entries it may see
    has_chunks: bool


class CompressionPlanner(Planner[int]):
    """Its spec is the number of tokens in a group."""

    def __call__(self, batch: PagedBatch) -> CompressionPlan:
        runs, ratio = Runs.of(batch), self.spec
        offsets, live = batch.positions % ratio, runs.slots != 0
        rows = torch.where(live & (offsets == ratio - 1), batch.cache_rows // ratio, -1)
        visible = (batch.positions + 1) // ratio * live
        return CompressionPlan(runs, rows, batch.rope_positions - offsets, visible, batch.chunks is not None)


@dataclass(frozen=True)
class CompressSpec:
    ratio: int
    dim: int
    overlap: bool  # the group before counts too, by its first `dim` channels; its own by the rest
    spare_rows: int = 0  # for drafts that may be taken back
    bias: Tensor | None = None  # [ratio, width] float32: added to the gates by place in the group
    writer: CacheWriterSpec | None = None  # given exactly if entries go straight into a cache, by `write`

    @property
    def width(self) -> int:
        return self.dim * (1 + self.overlap)

    @property
    def span(self) -> int:
        return self.ratio * (1 + self.overlap)

    @property
    def ring_shape(self) -> tuple[int, int]:
        return self.span + self.spare_rows, 2 * self.width


class Compress(Kernel[CompressSpec]):
    def __init__(self, spec: CompressSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.spec = spec

    def __call__(self, projected: Tensor, rings: Tensor, plan: CompressionPlan) -> Tensor:
        """[tokens, dim]: the entry of the group that each token closes, or zeros if it closes none.

        `projected` is float32 [tokens, 2 * width], values and then gates. An entry is its values
        under the softmax of their gates, by channel. `rings` [slots, *ring_shape] keeps open groups.
        """
        spec, size, runs = self.spec, rings.shape[1], plan.runs
        closing = (plan.rows >= 0).nonzero()
        back = torch.arange(spec.span - 1, -1, -1, device=closing.device)
        positions = runs.positions[closing] - back
        fresh = (back <= runs.before[closing])[..., None]
        rows = torch.where(
            fresh, projected[(closing - back).clamp(min=0)], rings[runs.slots[closing], positions % size]
        )
        values, gates = rows.chunk(2, dim=2)
        if spec.bias is not None:
            gates = gates + spec.bias[positions % spec.ratio]
        if spec.overlap:
            earlier = (back >= spec.ratio)[:, None]
            values, gates = (
                torch.where(earlier, x[..., : spec.dim], x[..., spec.dim :]) for x in (values, gates)
            )
        absent = (positions < 0)[..., None]
        pooled = projected.new_zeros(len(projected), spec.dim)
        weights = gates.masked_fill(absent, -torch.inf).softmax(dim=1)
        pooled[closing[:, 0]] = (values.masked_fill(absent, 0) * weights).sum(dim=1)
        kept = runs.ring_rows(size)
        rings.view(-1, rings.shape[2])[kept[kept >= 0]] = projected[kept >= 0]
        return pooled.to(self.target.dtype)

    def write(self, projected: Tensor, rings: Tensor, plan: CompressionPlan, pages: Tensor) -> None:
        assert self.spec.writer is not None
        CacheWriter(self.spec.writer, self.target)(
            self(projected, rings, plan), pages, plan.rows, plan.rope_positions
        )
