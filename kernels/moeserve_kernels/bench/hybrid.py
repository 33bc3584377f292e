"""The gated delta net at Qwen3.5-35B-A3B's shape, and attention over blocks at Qwen3.8-Flash-Next's."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from moeserve_kernels.bench.attention import PAGE, attention_spec
from moeserve_kernels.bench.case import Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_sparse import (
    BLOCK_ATTENTION,
    BlockAttention,
    BlockAttentionSpec,
    random_lists,
)
from moeserve_kernels.ops.gated_delta_net import DELTA_NET, DeltaNet, DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.hopper_delta import FLUSH_EVERY

CONTEXT = 8192
# Sequences, and the tokens of each.
STEPS = {
    "decode 1": (1, 1),
    "decode 32": (32, 1),
    "decode 256": (256, 1),
    "prefill 1,024": (1, 1024),
    "prefill 8 x 1,024": (8, 1024),
    "prefill 8,192": (1, 8192),
}


def _step(
    sequences: int, tokens: int, device: torch.device, context: int = CONTEXT
) -> tuple[PagedBatch, int]:
    """A batch that ends each sequence's context, and its number of pages."""
    pages, slots = ScatteredPages([context] * sequences, PAGE, device), range(1, sequences + 1)
    if tokens == 1:
        return pages.batch(decodes=[(slot, context) for slot in slots]), pages.num_pages
    return pages.batch(chunks=[(slot, context - tokens, context) for slot in slots]), pages.num_pages


def delta_cases(selector: Selector) -> Iterator[Case]:
    target, key_heads, heads, dim = selector.target, 16, 32, 128
    channels = (2 * key_heads + heads) * dim
    taps, ones = probe_rows(target, 4, channels).float(), torch.ones(dim, device=target.device)
    spec = DeltaNetSpec(
        key_heads, dim, taps, ones[:heads] / 64, ones[:heads], ones, output_format=Fp8Format()
    )
    net = selector.build(DELTA_NET, spec)
    for name, (sequences, tokens) in STEPS.items():
        yield _delta_case(name, net, sequences, tokens)


def _delta_case(name: str, net: DeltaNet, sequences: int, tokens: int) -> Case:
    spec, target = net.spec, net.target
    batch, _ = _step(sequences, tokens, target.device)
    widths = spec.taps.shape[1] + spec.heads * spec.value_dim, 2 * spec.heads
    qkvz, ba = (probe_rows(target, sequences * tokens, width) for width in widths)
    nbytes = sequences * spec.shapes[0].numel() * 4 + qkvz.nbytes
    pools = torch.zeros(rotations(nbytes), sequences + 1, net.slot_size, device=target.device)
    calls: list[Callable[[], object]] = [partial(net, qkvz, ba, pool, batch) for pool in pools]
    if decodes := batch.decodes:
        # A kernel may defer its writes, so sequences must advance, and for a whole cycle of them.
        calls[-1] = lambda: (net(qkvz, ba, pools[-1], batch), decodes.lengths.add_(1))
        calls *= FLUSH_EVERY
    return Case(name, net.name, calls, nbytes, 6 * len(qkvz) * spec.shapes[0].numel())


def block_attention_cases(selector: Selector) -> Iterator[Case]:
    dense = replace(attention_spec(selector.target, 24, 2, 256, 64), output_format=None, gated=True)
    spec = BlockAttentionSpec(dense, block=4, top_k=512, max_positions=4 * CONTEXT)
    attention = selector.build(BLOCK_ATTENTION, spec)
    for name, (sequences, tokens) in STEPS.items():
        yield _block_case(name, attention, spec, *_step(sequences, tokens, selector.target.device))
    long = _step(1, CONTEXT, selector.target.device, 4 * CONTEXT)
    yield _block_case("prefill 8,192 after 24,576", attention, spec, *long)
    # Trained indexers give neighbouring tokens about nine blocks of ten in common.
    yield _block_case("prefill 8,192 after 24,576, alike lists", attention, spec, *long, alike=0.98)


def _block_case(
    name: str, attention: BlockAttention, spec: BlockAttentionSpec, batch: PagedBatch, num_pages: int,
    alike: float = 0.0,
) -> Case:  # fmt: skip
    dense, target, slots = spec.attention, attention.target, Runs.of(batch).slots
    qkv, lists = probe_rows(target, len(slots), dense.channels), random_lists(spec, batch, slots, alike)
    pairs = int((lists.rows >= 0).sum()) * spec.block
    nbytes = min(pairs, num_pages * PAGE) * 2 * dense.kv_heads * dense.head_dim * 2
    caches = (probe_rows(target, num_pages, *dense.page_shape) for _ in range(rotations(nbytes)))
    calls = [partial(attention.over, lists, slots, qkv, cache, batch) for cache in caches]
    return Case(name, attention.name, calls, nbytes, 4 * dense.heads * dense.head_dim * pairs)
