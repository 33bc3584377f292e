"""The gated delta net at Qwen3.5-35B-A3B's shape, and attention over blocks at Qwen3.8-Flash-Next's."""

from collections.abc import Iterator
from functools import partial

import torch

from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_sparse import BLOCK_ATTENTION, BlockAttentionSpec, spread_lists
from moeserve_kernels.ops.attention.gqa import AttentionSpec
from moeserve_kernels.ops.gated_delta_net import DELTA_NET, DeltaNetSpec

PAGE, CONTEXT = 64, 8192
# Sequences, and the tokens of each.
STEPS = {
    "decode 1": (1, 1),
    "decode 32": (32, 1),
    "decode 256": (256, 1),
    "prefill 8 x 1,024": (8, 1024),
    "prefill 8,192": (1, 8192),
}


def _step(sequences: int, tokens: int, device: torch.device) -> tuple[PagedBatch, int]:
    """A batch that ends each sequence's context, and its number of pages."""
    pages, slots = ScatteredPages([CONTEXT] * sequences, PAGE, device), range(1, sequences + 1)
    if tokens == 1:
        return pages.batch(decodes=[(slot, CONTEXT) for slot in slots]), pages.num_pages
    return pages.batch(chunks=[(slot, CONTEXT - tokens, CONTEXT) for slot in slots]), pages.num_pages


def delta_cases(selector: Selector) -> Iterator[Case]:
    target, key_heads, heads, dim = selector.target, 16, 32, 128
    channels = (2 * key_heads + heads) * dim
    taps, ones = probe_rows(target, 4, channels).float(), torch.ones(dim, device=target.device)
    spec = DeltaNetSpec(
        key_heads, dim, taps, ones[:heads] / 64, ones[:heads], ones, output_format=Fp8Format()
    )
    net = selector.build(DELTA_NET, spec)
    for name, (sequences, tokens) in STEPS.items():
        batch, _ = _step(sequences, tokens, target.device)
        qkvz, ba = (probe_rows(target, sequences * tokens, n) for n in (channels + heads * dim, 2 * heads))
        nbytes = 2 * sequences * heads * dim * dim * 4 + qkvz.nbytes  # each matrix is read and written
        pools = torch.zeros(rotations(nbytes), sequences + 1, spec.slot_size, device=target.device)
        calls = [partial(net, qkvz, ba, pool, batch) for pool in pools]
        yield Case(name, net.name, calls, nbytes, 6 * len(qkvz) * heads * dim * dim)


def block_attention_cases(selector: Selector) -> Iterator[Case]:
    target, heads, kv_heads, dim = selector.target, 24, 2, 256
    spec = BlockAttentionSpec(AttentionSpec(heads, kv_heads, dim, dim**-0.5, PAGE), block=4, top_k=512)
    attention = selector.build(BLOCK_ATTENTION, spec)
    for name, (sequences, tokens) in STEPS.items():
        batch, num_pages = _step(sequences, tokens, target.device)
        slots, qkv = (
            Runs.of(batch).slots,
            probe_rows(target, sequences * tokens, (heads + 2 * kv_heads) * dim),
        )
        lists = spread_lists(spec, batch, slots)
        pairs = int((lists.rows >= 0).sum()) * spec.block
        nbytes = min(pairs, sequences * CONTEXT) * 2 * kv_heads * dim * 2
        caches = (probe_rows(target, num_pages, *spec.attention.page_shape) for _ in range(rotations(nbytes)))
        calls = [partial(attention.over, lists, slots, qkv, cache, batch) for cache in caches]
        yield Case(name, attention.name, calls, nbytes, 4 * heads * dim * pairs)
