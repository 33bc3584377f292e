"""Grouped-query attention at Qwen3-30B-A3B's and Qwen3.5-35B-A3B's shapes, with norms, RoPE and append."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.gqa import ATTENTION, Attention, AttentionSpec

PAGE = 64
DECODES = {
    "1 x 1,150": [1150],
    "8 x 1,150": [1150] * 8,
    "32 x 1,150": [1150] * 32,
    "256 x 1,150": [1150] * 256,
    "16 x 10,000": [10000] * 16,
    "1 x 32,000": [32000],
    "63 x 1,000 and 1 x 32,000": [1000] * 63 + [32000],
}
PROMPTS = {"8 x 1,024": (8, 0, 1024), "8,192": (1, 0, 8192), "8,192 after 24,576": (1, 24576, 32768)}
# What the variants of the first shape run.
CHOSEN = "1 x 1,150", "32 x 1,150", "16 x 10,000", "8,192", "8,192 after 24,576"


def attention_spec(target: Target, heads: int, kv_heads: int, dim: int, rotary: int) -> AttentionSpec:
    angles, gains = probe_rows(target, 32768, rotary // 2).float(), torch.ones(dim, device=target.device)
    rope = Rope(torch.cat((angles.cos(), angles.sin()), dim=1))
    return AttentionSpec(
        heads, kv_heads, dim, dim**-0.5, PAGE, rope, (gains, gains), output_format=Fp8Format()
    )


def attention_cases(selector: Selector) -> Iterator[Case]:
    qwen3 = attention_spec(selector.target, 32, 4, 128, 128)
    qwen35 = replace(attention_spec(selector.target, 16, 2, 256, 64), gated=True)
    variants = {
        "": qwen3,
        ", FP8 cache": replace(qwen3, kv_scales=(1.0, 1.0)),
        ", heads of 256": qwen35,
        ", heads of 256, FP8 cache": replace(qwen35, kv_scales=(1.0, 1.0)),
    }
    for variant, spec in variants.items():
        attention = selector.build(ATTENTION, spec)
        for name, lengths in DECODES.items():
            if not variant or name in CHOSEN:
                yield _case(f"decode {name}{variant}", attention, lengths)
        yield _case(f"decode 32 x 12,000, 8,192 shared{variant}", attention, [12000] * 32, shared=8192)
        yield _case(f"decode 256 x 1,150, 3 drafts{variant}", attention, [1150] * 256, width=4)
        for name, (count, start, end) in PROMPTS.items():
            if not variant or name in CHOSEN:
                yield _case(f"prefill {name}{variant}", attention, [end] * count, start)


def _case(
    name: str,
    attention: Attention,
    lengths: list[int],
    start: int | None = None,
    shared: int = 0,
    width: int = 1,
) -> Case:
    """Decodes of `width` tokens whose first `shared` are in common, or chunks from `start` on."""
    spec, target = attention.spec, attention.target
    pages = ScatteredPages(lengths, PAGE, target.device)
    if start is None:
        batch, pairs = pages.batch(list(enumerate(lengths, start=1)), width=width), width * sum(lengths)
        batch.page_table[2:, : shared // PAGE] = batch.page_table[1, : shared // PAGE]
    else:
        batch = pages.batch(chunks=[(slot, start, end) for slot, end in enumerate(lengths, start=1)])
        pairs = sum(end**2 - start**2 for end in lengths) // 2
    qkv = probe_rows(target, len(batch.positions), spec.channels)
    token_bytes = 2 * spec.kv_heads * spec.head_dim * attention.cache_dtype.itemsize
    nbytes = (sum(lengths) - (len(lengths) - 1) * shared) * token_bytes
    caches = probe_rows(target, rotations(nbytes) if start is None else 2, pages.num_pages, *spec.page_shape)
    calls = [partial(attention, qkv, cache, batch) for cache in caches.to(attention.cache_dtype)]
    return Case(name, attention.name, calls, nbytes, 4 * spec.heads * spec.head_dim * pairs)
