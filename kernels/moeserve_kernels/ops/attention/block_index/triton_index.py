# mypy: allow-untyped-defs
"""Norms, RoPE, mean pooling and the cache write for a block indexer's few heads, in one launch.

A token has two programs of one warp, for its queries and for its block's key. Latency bounds it.
"""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.formats.triton_latent_cache import PageLayout, format_refusal, powers_of_two, store_row
from moeserve_kernels.ops.attention.block_index.reference import BlockIndexInputs, BlockIndexSpec
from moeserve_kernels.ops.attention.gqa.triton_append import normed_and_rotated
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch


class TritonBlockIndexInputs(TritonKernel[BlockIndexSpec], BlockIndexInputs):
    @classmethod
    def refusal(cls, spec: BlockIndexSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or powers_of_two(spec.dim) or format_refusal(spec.keys.format)

    def __call__(
        self, projected: Tensor, rings: Tensor, pages: Tensor, batch: PagedBatch, runs: Runs
    ) -> Tensor:
        spec, keys, ring = self.spec, self.spec.keys, rings.shape[1]
        layout = PageLayout.of(LatentCache(pages, keys.format, keys.page_rows))
        queries = projected.new_empty(len(projected), spec.heads * spec.dim)
        launch(
            _index_inputs, (len(projected), 2), self.target,
            projected, projected.stride(0), queries, rings, rings.stride(0), pages, runs.slots, runs.before,
            runs.after, batch.positions, batch.rope_positions, batch.cache_rows, self.rope.table,
            spec.query_norm, keys.weight, keys.eps, layout,
            spec.heads, triton.next_power_of_2(spec.heads), spec.block, ring, triton.next_power_of_2(ring),
            self.rope.dims, self.rope.interleaved, num_warps=1,
        )  # fmt: skip
        return queries


@triton.jit(do_not_specialize=["slots", "before", "after", "positions", "rope_positions", "cache_rows"])
def _index_inputs(
    projected, stride, queries, rings, ring_stride, pages, slots, before, after, positions, rope_positions,
    cache_rows, angles, query_norm, key_norm, eps, PAGE: tl.constexpr, HEADS: tl.constexpr,
    HEAD_ROWS: tl.constexpr, BLOCK: tl.constexpr, RING: tl.constexpr, RING_ROWS: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = PAGE.format.channels
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)[None, :]
    position, rope_position = tl.load(positions + token), tl.load(rope_positions + token) + tl.arange(0, 1)
    row = tl.load(cache_rows + token) // BLOCK
    pdl_wait(PDL)
    if tl.program_id(1) == 0:
        heads = tl.arange(0, HEAD_ROWS)[:, None]
        query = tl.load(projected + token * stride + heads * DIM + channels, heads < HEADS, 0.0).to(
            tl.float32
        )
        query = normed_and_rotated(query, query_norm, angles, rope_position, eps, ROTARY, INTERLEAVED)
        tl.store(queries + (token * HEADS + heads) * DIM + channels, query, heads < HEADS)
        return
    slot, earlier, later = tl.load(slots + token), tl.load(before + token), tl.load(after + token)
    offset, back = position % BLOCK, tl.arange(0, RING_ROWS)[:, None]
    keys, ring = projected + HEADS * DIM + channels, rings + slot.to(tl.int64) * ring_stride + channels
    if (slot != 0) & (offset == BLOCK - 1):
        fresh = tl.load(keys + (token - back) * stride, (back < BLOCK) & (back <= earlier), 0.0).to(
            tl.float32
        )
        saved = tl.load(ring + (position - back) % RING * DIM, (back < BLOCK) & (back > earlier), 0.0)
        # In a fixed order, and the same wherever a token's key came from.
        mean = tl.sum(fresh + saved, axis=0, keep_dims=True) / BLOCK
        key = normed_and_rotated(mean, key_norm, angles, rope_position - offset, eps, ROTARY, INTERLEAVED)
        store_row(pages, row, key.reshape(DIM), PAGE)
    # Only the last token of a run's first block reads the ring, so it also replaces the ring's rows.
    if (slot != 0) & (earlier <= offset) & ((offset == BLOCK - 1) | (later == 0)):
        kept = (back < RING) & (back <= earlier + later)
        latest = tl.load(keys + (token + later - back) * stride, kept, 0.0).to(tl.float32)
        tl.debug_barrier()
        tl.store(ring + (position + later - back) % RING * DIM, latest, kept)
