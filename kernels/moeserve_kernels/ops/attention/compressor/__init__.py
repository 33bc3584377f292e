"""Pools each group of tokens into one entry of a compressed cache, across steps and chunks."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.ops.attention.common.planner import count_differences
from moeserve_kernels.ops.attention.compressor.reference import (
    Compress,
    CompressionPlan,
    CompressionPlanner,
    CompressSpec,
)
from moeserve_kernels.ops.attention.compressor.triton_compress import TritonCompress, TritonCompressionPlanner
from moeserve_kernels.ops.attention.rotary import CACHE_WRITER

__all__ = ["COMPRESS", "COMPRESSION_PLANNER", "Compress", "CompressSpec", "CompressionPlan"]


def _probe_planner(planner: CompressionPlanner, ratio: int) -> list[Tensor]:
    pages = ScatteredPages((3 * ratio, 2 * ratio), ratio, planner.target.device)
    chunks = [(1, ratio - 1, 2 * ratio + 1), (0, 0, 1), (0, 0, 0)]
    plan = planner(pages.batch([(2, 2 * ratio), (0, 0)], chunks, width=2, rope_offset=3))
    return [x.float() for x in (*vars(plan.runs).values(), plan.rows, plan.rope_positions, plan.visible)]


def _describe(spec: CompressSpec) -> str:
    shape = (
        f"{spec.ratio}x{spec.dim}" + " overlapping" * spec.overlap + " with bias" * (spec.bias is not None)
    )
    return f"{shape} into {CACHE_WRITER.describe(spec.writer)}" if spec.writer else shape


def _probe(pool: Compress, spec: CompressSpec) -> list[Tensor]:
    target, ratio, writer = pool.target, spec.ratio, spec.writer
    pages = ScatteredPages((4 * ratio, 2 * ratio), ratio * (writer.page_rows if writer else 1), target.device)
    rings = torch.full((3, *spec.ring_shape), torch.nan, device=target.device)
    steps = (
        pages.batch(chunks=[(2, 0, ratio - 1), (1, 0, 2 * ratio + 1)]),
        pages.batch(decodes=[(2, ratio), (0, 0)]),
        pages.batch(chunks=[(2, ratio, 2 * ratio - 1)]),
        pages.batch(decodes=[(2, 2 * ratio)], chunks=[(1, 2 * ratio + 1, 4 * ratio)]),
    )
    results = []
    for seed, step in enumerate(steps):
        plan = CompressionPlanner(ratio, target)(step)
        projected = probe_rows(target, len(step.positions), 2 * spec.width, seed=seed).float()
        if writer:
            cache = LatentCache.poisoned(pages.num_pages, writer.format, writer.page_rows, target.device)
            positions = (
                (plan.rope_positions + 1) % len(writer.rope.table) if writer.rope else plan.rope_positions
            )
            pool.write(projected, rings, plan._replace(rope_positions=positions), cache.pages)
            results.append(cache.read(plan.rows))
        else:
            results.append(pool(projected, rings, plan).float())
    return [torch.cat(results)]


COMPRESSION_PLANNER = Operation(
    "compression plan",
    (TritonCompressionPlanner,),
    CompressionPlanner,
    "1 in {}".format,
    _probe_planner,
    count_differences,
)
COMPRESS = Operation("compressor", (TritonCompress,), Compress, _describe, _probe)
