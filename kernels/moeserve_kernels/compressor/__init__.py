"""Pools each group of tokens into one entry of a compressed cache, across steps and chunks."""

import torch
from torch import Tensor

from moeserve_kernels.compressor.reference import Pool, PoolSpec
from moeserve_kernels.compressor.triton_pool import TritonPool
from moeserve_kernels.operation import Operation, probe_rows
from moeserve_kernels.paging_probe import ScatteredPages
from moeserve_kernels.runs import Runs

__all__ = ["POOL", "Pool", "PoolSpec"]


def _describe(spec: PoolSpec) -> str:
    return f"{spec.ratio}x{spec.dim}" + " overlapping" * spec.overlap + " with bias" * (spec.bias is not None)


def _probe(pool: Pool, spec: PoolSpec) -> list[Tensor]:
    target, ratio = pool.target, spec.ratio
    pages = ScatteredPages((4 * ratio, ratio), ratio, target.device)
    rings = torch.full((3, *spec.ring_shape), torch.nan, device=target.device)
    steps = (
        pages.batch(chunks=[(2, 0, ratio - 1), (1, 0, 2 * ratio + 1)]),
        pages.batch(decodes=[(2, ratio), (0, 0)], chunks=[(1, 2 * ratio + 1, 4 * ratio)]),
    )
    return [
        pool(
            probe_rows(target, len(step.positions), 2 * spec.width, seed=i).float(), rings, Runs.of(step)
        ).float()
        for i, step in enumerate(steps)
    ]


POOL = Operation("compressor", (TritonPool,), Pool, _describe, _probe)
