"""Pools each group of tokens into one entry of a compressed cache, across steps and chunks."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.compressor.reference import Compress, CompressSpec
from moeserve_kernels.ops.attention.compressor.triton_compress import TritonCompress

__all__ = ["COMPRESS", "Compress", "CompressSpec"]


def _describe(spec: CompressSpec) -> str:
    return f"{spec.ratio}x{spec.dim}" + " overlapping" * spec.overlap + " with bias" * (spec.bias is not None)


def _probe(pool: Compress, spec: CompressSpec) -> list[Tensor]:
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


COMPRESS = Operation("compressor", (TritonCompress,), Compress, _describe, _probe)
