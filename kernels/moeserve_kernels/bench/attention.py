"""Grouped-query attention at Qwen3-30B-A3B's shape, with its norms, RoPE and cache append."""

from collections.abc import Iterator
from functools import partial

import torch

from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.rope import Rope
from moeserve_kernels.ops.attention.gqa import ATTENTION, AttentionSpec

HEADS, KV_HEADS, DIM, PAGE = 32, 4, 128, 64
TOKEN_BYTES = 2 * KV_HEADS * DIM * 2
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


def attention_cases(selector: Selector) -> Iterator[Case]:
    target = selector.target
    angles = probe_rows(target, 32768, DIM // 2).float()
    gains = torch.ones(DIM, device=target.device)
    rope = Rope(torch.cat((angles.cos(), angles.sin()), dim=1))
    spec = AttentionSpec(
        HEADS, KV_HEADS, DIM, DIM**-0.5, PAGE, rope, (gains, gains), output_format=Fp8Format()
    )
    attention = selector.build(ATTENTION, spec)

    def case(name: str, lengths: list[int], start: int | None, pairs: float) -> Case:
        pages = ScatteredPages(lengths, PAGE, target.device)
        if start is None:
            batch = pages.batch(decodes=list(enumerate(lengths, start=1)))
        else:
            batch = pages.batch(chunks=[(slot, start, end) for slot, end in enumerate(lengths, start=1)])
        qkv = probe_rows(target, len(batch.positions), (HEADS + 2 * KV_HEADS) * DIM)
        nbytes = sum(lengths) * TOKEN_BYTES
        caches = probe_rows(
            target, rotations(nbytes) if start is None else 2, pages.num_pages, *spec.page_shape
        )
        calls = [partial(attention, qkv, cache, batch) for cache in caches]
        return Case(name, attention.name, calls, nbytes, 4 * HEADS * DIM * pairs)

    for name, lengths in DECODES.items():
        yield case(f"decode {name}", lengths, None, sum(lengths))
    for name, (count, start, end) in PROMPTS.items():
        yield case(f"prefill {name}", [end] * count, start, count * (end**2 - start**2) / 2)
