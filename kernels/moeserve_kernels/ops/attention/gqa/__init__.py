"""Grouped-query attention over a paged cache, with its head norms, RoPE and cache append."""

import torch
from torch import Tensor

from moeserve_kernels.core.operation import Operation, probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.formats.activations import as_seen
from moeserve_kernels.ops.attention.gqa.cpu import CpuAttention
from moeserve_kernels.ops.attention.gqa.hopper_attention import FEW_DECODES, HopperAttention
from moeserve_kernels.ops.attention.gqa.reference import Attention, AttentionSpec
from moeserve_kernels.ops.attention.gqa.triton_attention import TritonAttention

__all__ = ["ATTENTION", "Attention", "AttentionSpec"]


def _describe(spec: AttentionSpec) -> str:
    features = {
        "head norms": spec.qk_norms,
        "no rope": not spec.rope,
        "fp8 cache": spec.kv_scales,
        "local": spec.local_chunk,
        f"to {spec.output_format}": spec.output_format,
    }
    present = (name for name, value in features.items() if value)
    return ", ".join((f"{spec.heads}/{spec.kv_heads}x{spec.head_dim}", *present))


def _probe(attention: Attention, spec: AttentionSpec) -> list[Tensor]:
    target = attention.target
    long = min(200, len(spec.rope.table)) if spec.rope else 200
    short = long // 10 + 2
    pages = ScatteredPages((long, short), spec.page_size, target.device)
    cache = torch.full((pages.num_pages, *spec.page_shape), torch.nan, device=target.device).to(
        attention.cache_dtype
    )
    steps = (
        pages.batch(chunks=[(1, 0, long // 2), (2, 0, short - 2)]),
        pages.batch(decodes=[(2, short - 1)], chunks=[(1, long // 2, long - 1)]),
        pages.batch(decodes=[(1, long), (2, short)] + [(0, 0)] * max(target.num_sms // 4 + 1, FEW_DECODES)),
    )
    channels = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    return [
        as_seen(attention(probe_rows(target, len(step.positions), channels, seed=i), cache, step))
        for i, step in enumerate(steps)
    ]


ATTENTION = Operation(
    "attention", (HopperAttention, TritonAttention, CpuAttention), Attention, _describe, _probe
)
