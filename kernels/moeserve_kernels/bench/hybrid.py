"""The gated delta net at Qwen3.5-35B-A3B's shape, and Qwen3.8-Flash-Next's sparse attention."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moeserve_kernels.bench.attention import PAGE, attention_spec
from moeserve_kernels.bench.case import PAST_L2, Case, rotations
from moeserve_kernels.core.operation import probe_rows
from moeserve_kernels.core.paging_probe import ScatteredPages
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Fp8Format
from moeserve_kernels.formats.latent_cache import plain_format
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.attention.block_index import BLOCK_INDEX, BlockIndexInputs, BlockIndexSpec
from moeserve_kernels.ops.attention.block_sparse import (
    BLOCK_ATTENTION,
    BlockAttention,
    BlockAttentionSpec,
    random_lists,
)
from moeserve_kernels.ops.attention.indexer import INDEXER, Indexer, IndexerSpec
from moeserve_kernels.ops.attention.rotary import CacheWriterSpec
from moeserve_kernels.ops.gated_delta_net import DELTA_NET, DeltaNet, DeltaNetSpec
from moeserve_kernels.ops.gated_delta_net.cuda_delta import LOG_LENGTH

CONTEXT, DRAFTS = 8192, 3
BLOCK, TOP_K = 4, 512
# Trained indexers give neighbouring tokens about nine blocks of ten in common.
ALIKE = 0.98


class Step(NamedTuple):
    """Tokens that end each sequence's context."""

    sequences: int
    tokens: int
    context: int = CONTEXT

    @property
    def decodes(self) -> bool:
        return self.tokens <= 1 + DRAFTS

    @property
    def name(self) -> str:
        if self.decodes:
            return f"decode {self.sequences}" + f" x {self.tokens}" * (self.tokens > 1)
        after = f" after {self.context - self.tokens:,}" * (self.context > CONTEXT)
        return "prefill " + f"{self.sequences} x " * (self.sequences > 1) + f"{self.tokens:,}{after}"

    def batch(self, target: Target) -> tuple[PagedBatch, int]:
        """With its number of pages."""
        pages = ScatteredPages([self.context] * self.sequences, PAGE, target.device)
        slots, end = range(1, self.sequences + 1), self.context
        if self.decodes:
            return pages.batch([(slot, end) for slot in slots], width=self.tokens), pages.num_pages
        return pages.batch([], [(slot, end - self.tokens, end) for slot in slots]), pages.num_pages


PLAIN = Step(1, 1), Step(32, 1), Step(256, 1), Step(1, 1024), Step(8, 1024), Step(1, 8192)
WITH_DRAFTS = Step(1, 4), Step(32, 4), Step(256, 2), Step(256, 4)
LONG = Step(1, CONTEXT, 4 * CONTEXT)


def delta_cases(selector: Selector) -> Iterator[Case]:
    target, key_heads, heads, dim = selector.target, 16, 32, 128
    channels = (2 * key_heads + heads) * dim
    taps, ones = probe_rows(target, 4, channels).float(), torch.ones(dim, device=target.device)
    spec = DeltaNetSpec(
        key_heads, dim, taps, ones[:heads] / 64, ones[:heads], ones, output_format=Fp8Format()
    )
    for drafts, steps in (0, PLAIN), (DRAFTS, WITH_DRAFTS):
        net = selector.build(DELTA_NET, replace(spec, drafts=drafts))
        yield from (_delta_case(net, step) for step in steps)


def _delta_case(net: DeltaNet, step: Step) -> Case:
    spec, target = net.spec, net.target
    batch, _ = step.batch(target)
    widths = spec.taps.shape[1] + spec.heads * spec.value_dim, 2 * spec.heads
    qkvz, ba = (probe_rows(target, len(batch.positions), width) for width in widths)
    nbytes = step.sequences * spec.shapes[0].numel() * 4 + qkvz.nbytes
    pools = torch.zeros(rotations(nbytes), step.sequences + 1, net.slot_size, device=target.device)
    calls: list[Callable[[], object]] = [partial(net, qkvz, ba, pool, batch) for pool in pools]
    if decodes := batch.decodes:
        # A kernel may defer its writes, so sequences accept every token, for a whole cycle of them.
        calls[-1] = lambda: (net(qkvz, ba, pools[-1], batch), decodes.lengths.add_(step.tokens))
        calls *= LOG_LENGTH // step.tokens
    return Case(step.name, net.name, calls, nbytes, 6 * len(qkvz) * spec.shapes[0].numel())


def _caches(target: Target, nbytes: int, *shape: int) -> Tensor:
    """Enough copies that calls which read `nbytes` of each find nothing in L2."""
    copies = 1 if nbytes > PAST_L2 else rotations(nbytes)
    return torch.randn(copies, *shape, dtype=target.dtype, device=target.device)


def block_attention_cases(selector: Selector) -> Iterator[Case]:
    dense = replace(attention_spec(selector.target, 24, 2, 256, 64), output_format=None, gated=True)
    spec = BlockAttentionSpec(dense, BLOCK, TOP_K, LONG.context, DRAFTS)
    attention = selector.build(BLOCK_ATTENTION, spec)
    yield from (_block_case(attention, spec, step, 0.0) for step in (*PLAIN, LONG, Step(32, 4)))
    yield from (_block_case(attention, spec, step, ALIKE) for step in (LONG, *WITH_DRAFTS))


def _block_case(attention: BlockAttention, spec: BlockAttentionSpec, step: Step, alike: float) -> Case:
    dense, target = spec.attention, attention.target
    batch, num_pages = step.batch(target)
    slots = Runs.of(batch).slots
    qkv, lists = probe_rows(target, len(slots), dense.channels), random_lists(spec, batch, slots, alike)
    chosen = lists.rows[lists.rows >= 0]
    nbytes = len(chosen.unique()) * BLOCK * 2 * dense.kv_heads * dense.head_dim * 2
    caches = _caches(target, nbytes, num_pages, *dense.page_shape)
    calls = [partial(attention.over, lists, slots, qkv, cache, batch) for cache in caches]
    name = step.name + ", alike lists" * (alike > 0)
    return Case(name, attention.name, calls, nbytes, 4 * dense.heads * dense.head_dim * len(chosen) * BLOCK)


def block_index_cases(selector: Selector) -> Iterator[Case]:
    """All that chooses a layer's blocks: the queries and pooled keys, their scores, and the top-k."""
    target, heads, dim = selector.target, 4, 128
    format, ones = plain_format(target.dtype, dim), torch.ones(dim, device=target.device)
    keys = CacheWriterSpec(format, PAGE // BLOCK, attention_spec(target, 24, 2, 256, 64).rope, 0, ones)
    inputs = selector.build(BLOCK_INDEX, BlockIndexSpec(heads, BLOCK, ones, keys, DRAFTS))
    indexer = selector.build(INDEXER, IndexerSpec(heads, format, keys.page_rows, BLOCK, TOP_K, LONG.context))
    yield from (_index_case(inputs, indexer, step) for step in (*PLAIN, LONG, *WITH_DRAFTS))


def _index_case(inputs: BlockIndexInputs, indexer: Indexer, step: Step) -> Case:
    spec, target = inputs.spec, inputs.target
    batch, num_pages = step.batch(target)
    runs, tokens = Runs.of(batch), len(batch.positions)
    projected = probe_rows(target, tokens, (spec.heads + 1) * spec.dim)
    weights = torch.ones(tokens, spec.heads, device=target.device)
    rings = weights.new_zeros(step.sequences + 1, *spec.ring_shape)

    def choose(pages: Tensor) -> object:
        return indexer(inputs(projected, rings, pages, batch, runs), weights, pages, batch, runs.slots)

    nbytes = step.sequences * step.context // BLOCK * spec.keys.format.row_bytes
    caches = _caches(target, nbytes, num_pages, spec.keys.page_rows * spec.dim).view(torch.uint8)
    pairs = int(batch.positions.sum()) // BLOCK
    calls = [partial(choose, pages) for pages in caches[: None if step.decodes else 2]]
    return Case(step.name, indexer.name, calls, nbytes + projected.nbytes, 2 * spec.heads * spec.dim * pairs)
