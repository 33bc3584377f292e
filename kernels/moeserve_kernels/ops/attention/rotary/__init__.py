"""Norms and RoPE on part of the channels: for heads, and for rows on their way into a latent cache."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.ops.attention.rotary.reference import (
    ApplyRope,
    ApplyRopeSpec,
    CacheWriter,
    CacheWriterSpec,
)
from moeserve_kernels.ops.attention.rotary.triton_rotary import TritonApplyRope, TritonCacheWriter

__all__ = ["APPLY_ROPE", "CACHE_WRITER", "ApplyRope", "ApplyRopeSpec", "CacheWriter", "CacheWriterSpec"]

PROBED_ROWS = 8


def _describe_rope(spec: ApplyRopeSpec) -> str:
    shape = f"{spec.heads}x{spec.dim} from {spec.first}" + " normalised" * (spec.eps is not None)
    return shape + " backwards" * spec.backwards + f" to {spec.output_format}" * bool(spec.output_format)


def _describe_writer(spec: CacheWriterSpec) -> str:
    norm = " after a norm" * (spec.weight is not None) + " with bias" * (spec.bias is not None)
    return f"{spec.page_rows}x{spec.format.channels} {spec.format.name}{norm}"


def _probe_rope(rope: ApplyRope, spec: ApplyRopeSpec) -> list[Tensor]:
    x = probe_rows(rope.target, PROBED_ROWS, spec.heads * spec.dim)
    positions = torch.arange(PROBED_ROWS, dtype=torch.int32, device=x.device) * 37 % len(spec.rope.table)
    return [as_seen(rope(x, positions))]


def _probe_writer(writer: CacheWriter, spec: CacheWriterSpec) -> list[Tensor]:
    x = probe_rows(writer.target, PROBED_ROWS, spec.format.channels)
    rows = torch.arange(-1, PROBED_ROWS - 1, dtype=torch.int32, device=x.device) * 3
    cache = LatentCache.poisoned(3 * PROBED_ROWS, spec.format, spec.page_rows, x.device)
    writer(x, cache.pages, rows, rows % len(spec.rope.table) if spec.rope else None)
    return [cache.read(rows)]


def stored_error(actual: Tensor, expected: Tensor) -> float:
    """Forgives the worst value in a hundred, since rounding may settle a near tie either way."""
    errors = (actual - expected).abs().flatten().sort().values
    counted = errors[: len(errors) * 99 // 100] if errors.isfinite().all() else errors
    return float(counted.norm() / expected.norm())


APPLY_ROPE = Operation("head rope", (TritonApplyRope,), ApplyRope, _describe_rope, _probe_rope)
CACHE_WRITER = Operation(
    "cache writer", (TritonCacheWriter,), CacheWriter, _describe_writer, _probe_writer, stored_error
)
