# mypy: allow-untyped-defs
"""The lightning indexer's scores: paged MQA logits, with the ReLU and the weighted sum of heads in registers.

A tile is 64 keys by (tokens x heads) query columns, so neighbouring tokens share each load of keys. FP8
queries meet FP8 keys on the FP8 tensor cores, and both scales are applied outside the GEMM. Decode is bound
by reading the keys, and prefill by the tensor cores.
"""

import triton
import triton.language as tl

from moeserve_kernels.formats.triton_latent_cache import locate, pointer_to, to_bfloat16, widen_scale
from moeserve_kernels.runtime.triton_common import pdl_wait

VARYING = ["page_table", "table_stride", "slots", "positions", "first"]


@triton.jit
def count_candidates(slot, position, RATIO: tl.constexpr, BLOCK: tl.constexpr, LISTED: tl.constexpr):
    """How many entries a token chooses from. The last block in its list is the newest, and may be partial."""
    visible = tl.where(slot == 0, 0, (position + 1) // RATIO)
    if LISTED:
        visible -= tl.maximum(tl.cdiv(visible, BLOCK) - LISTED, 0) * BLOCK
    return visible


@triton.jit
def candidate_rows(own_pages, own_blocks, candidates, PAGE_ROWS: tl.constexpr, BLOCK: tl.constexpr):
    entries = candidates.to(tl.uint32)
    if own_blocks is not None:
        entries = tl.load(own_blocks + entries // BLOCK).to(tl.uint32) * BLOCK + entries % BLOCK
    return tl.load(own_pages + entries // PAGE_ROWS).to(tl.uint32) * PAGE_ROWS + entries % PAGE_ROWS


@triton.jit(do_not_specialize=[*VARYING, "dense", "end", "run", "weights", "weight_stride"])
def score(
    scores, width, first, page_table, table_stride, slots, positions, blocks, dense, end, run, queries,
    query_stride, query_scales, weights, weight_stride, pages, PAGE: tl.constexpr, HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, TOKENS: tl.constexpr, KEYS: tl.constexpr, RATIO: tl.constexpr,
    BLOCK: tl.constexpr, LISTED: tl.constexpr, ALL_KEPT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fill a row of `scores` for each token in [first, end), with NaN from its last score to the tile's end.

    The tokens come in runs of `run`, which no tile straddles. Up to ALL_KEPT entries need no scores.
    A narrowed indexer leaves tokens of up to `dense` entries to a launch without `blocks`.
    """
    FORMAT: tl.constexpr = PAGE.format
    DIM: tl.constexpr = FORMAT.channels
    PAGE_ROWS: tl.constexpr = PAGE.rows
    tiles = tl.cdiv(run, TOKENS)
    run_start = first + tl.program_id(0).to(tl.int64) // tiles * run
    base, stop = run_start + tl.program_id(0) % tiles * TOKENS, tl.minimum(run_start + run, end)
    token = base + tl.arange(0, TOKENS)
    pdl_wait(PDL)
    token_slots, position = (
        tl.load(slots + token, token < stop, 0),
        tl.load(positions + token, token < stop, 0),
    )
    counts = count_candidates(token_slots, position, RATIO, BLOCK, 0 if blocks is None else LISTED)
    counts = tl.where(counts > ALL_KEPT, counts, 0)
    if LISTED and blocks is None:
        counts = tl.where(counts <= dense, counts, 0)
    elif LISTED:
        counts = tl.where((position + 1) // RATIO > dense, counts, 0)
    if tl.program_id(1) * KEYS >= tl.max(counts):
        return
    # A thread holds two of every eight columns. In this order they are one token's, so sums need no shuffles.
    RUN: tl.constexpr = 1 if TOKENS >= 8 else 8 // TOKENS
    column = tl.arange(0, TOKENS * HEAD_BLOCK)
    owner, head = base + column // RUN % TOKENS, column // (RUN * TOKENS) * RUN + column % RUN
    live, channels = (owner < stop) & (head < HEADS), tl.arange(0, DIM)[None, :]
    query = tl.load(queries + (owner * query_stride + head * DIM)[:, None] + channels, live[:, None], 0.0)
    weight = tl.load(weights + owner * weight_stride + head, live, 0.0)
    if query_scales is not None:
        weight *= tl.load(query_scales + owner * HEADS + head, live, 0.0)
    own_blocks = None if blocks is None else blocks + base * LISTED
    own_scores = scores + (token - first)[None, :] * width
    while tl.max(counts) > 0:  # once for each sequence among the tokens
        slot = tl.max(tl.where(counts > 0, token_slots, 0))
        served = (token_slots == slot) & (counts > 0)
        count = tl.max(tl.where(served, counts, 0))
        own_pages = page_table + slot.to(tl.int64) * table_stride
        for start in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            keys = start + tl.arange(0, KEYS)
            rows = candidate_rows(own_pages, own_blocks, tl.minimum(keys, count - 1), PAGE_ROWS, BLOCK)
            records, scales = locate(pages, rows, PAGE)
            key = tl.load(records.to(pointer_to(FORMAT.body_type))[:, None] + channels)
            if query_scales is None:
                key = to_bfloat16(key)
            by_head = tl.maximum(tl.dot(key, query.T), 0.0) * weight[None, :]
            totals = tl.sum(tl.sum(by_head.reshape(KEYS, HEAD_BLOCK // RUN, TOKENS, RUN), axis=1), axis=2)
            if FORMAT.group:
                totals *= widen_scale(tl.load(scales.to(pointer_to(FORMAT.scale_type))), FORMAT)[:, None]
            # -0 must tie with 0, and a sequence that has gone to NaN must still choose rows of its own.
            totals = tl.where(tl.abs(totals) > 0, totals, 0.0)
            totals = tl.where(keys[:, None] < counts[None, :], totals, float("nan"))
            tl.store(own_scores + keys[:, None], totals, served[None, :])
        counts = tl.where(served, 0, counts)
