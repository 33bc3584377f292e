"""Grouped-query attention over a paged cache, with its head norms, RoPE and cache append."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8_MAX, as_seen
from moeserve_kernels.ops.attention.gqa.cpu import CpuAttention
from moeserve_kernels.ops.attention.gqa.hopper_attention import FEW_DECODES, HopperAttention
from moeserve_kernels.ops.attention.gqa.reference import Attention, AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_attention import TritonAttention

__all__ = ["ATTENTION", "Attention", "AttentionSpec"]

LONG_CONTEXT = 4500


def _describe(spec: AttentionSpec) -> str:
    features = {
        "head norms": spec.qk_norms,
        "no rope": not spec.rope,
        "fp8 cache": spec.kv_scales,
        "gated": spec.gated,
        "local": spec.local_chunk,
        f"to {spec.output_format}": spec.output_format,
    }
    present = (name for name, value in features.items() if value)
    return ", ".join((f"{spec.heads}/{spec.kv_heads}x{spec.head_dim}", *present))


def filled_cache(attention: Attention, pages: ScatteredPages, lengths: Sequence[int]) -> Tensor:
    """Random keys and values for this many first tokens of each sequence, and NaN in all other rows."""
    spec, target = attention.spec, attention.target
    cache = torch.empty(pages.num_pages, *spec.page_shape, dtype=attention.cache_dtype, device=target.device)
    rows = pages.batch(chunks=[(slot, 0, end) for slot, end in enumerate(lengths, start=1)]).cache_rows
    earlier = probe_rows(target, len(rows), 2, spec.kv_heads, spec.head_dim, seed=9).float()
    if spec.kv_scales:
        earlier = (earlier / earlier.new_tensor(spec.kv_scales)[:, None, None]).clamp(-FP8_MAX, FP8_MAX)
    cache.fill_(torch.nan)[rows // spec.page_size, :, :, rows % spec.page_size] = earlier.to(cache.dtype)
    return cache


def probe_context(spec: AttentionSpec, target: Target) -> int:
    """Long enough to be split, and to share a prefix. Only a real GPU has time for that."""
    wanted = LONG_CONTEXT if target.device.type == "cuda" else 200
    return min(wanted, len(spec.rope.table)) if spec.rope else wanted


def _probe(attention: Attention, spec: AttentionSpec) -> list[Tensor]:
    target, long = attention.target, probe_context(spec, attention.target)
    cached, short = max(long - 200, 0), min(long, 200) // 10 + 2
    pages = ScatteredPages((long, short, long), spec.page_size, target.device)
    cache, middle = filled_cache(attention, pages, (cached, 0, 0)), (cached + long) // 2
    padding = [(0, 0)] * max(target.num_sms // 4 + 1, FEW_DECODES)
    forked = cached // spec.page_size * spec.page_size  # sequence 3 shares these tokens with sequence 1
    steps = (
        pages.batch(chunks=[(1, cached, middle), (2, 0, short - 2)]),
        pages.batch(decodes=[(2, short - 1)], chunks=[(1, middle, long - 1)]),
        pages.batch(decodes=[(1, long), (2, short), (3, forked + 1), *padding]),
    )
    table = steps[-1].page_table
    table[3, : forked // spec.page_size] = table[1, : forked // spec.page_size]
    return [
        as_seen(attention(probe_rows(target, len(step.positions), spec.channels, seed=i), cache, step))
        for i, step in enumerate(steps)
    ]


ATTENTION = Operation(
    "attention", (HopperAttention, TritonAttention, CpuAttention), Attention, _describe, _probe
)
