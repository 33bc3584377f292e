# mypy: allow-untyped-defs
"""Head norms, RoPE and the cache append, in one pass over the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.attention.reference import AttentionSpec
from moeserve_kernels.launch import launch
from moeserve_kernels.paging import PagedBatch
from moeserve_kernels.target import Target
from moeserve_kernels.triton_common import await_inputs

HEADS_AT_ONCE = 8


@triton.jit
def _partners(channels, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For each channel: the one it turns with, their angle's index, and whether it leads the pair."""
    if INTERLEAVED:
        partner, angle, leads = channels ^ 1, channels % ROTARY // 2, channels % 2 == 0
    else:
        HALF: tl.constexpr = ROTARY // 2
        partner, angle, leads = (channels + HALF) % ROTARY, channels % HALF, channels < HALF
    return partner, angle, leads


@triton.jit(do_not_specialize=["first_token", "positions", "cache_rows"])
def _append(
    qkv, stride, first_token, queries, cache, positions, cache_rows, angles, norms, eps, k_scale, v_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
    channels = tl.arange(0, DIM)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    inside = heads < HEADS + 2 * KV_HEADS
    await_inputs(PDL)
    row = tl.load(cache_rows + token).to(tl.int64)
    source = qkv + token * stride + heads * DIM
    raw = tl.load(source + channels, inside, 0.0).to(tl.float32)
    x = raw
    if norms is not None:
        gains = norms + tl.where(is_query, 0, DIM)
        shrink = tl.rsqrt(tl.sum(raw * raw, axis=1, keep_dims=True) / DIM + eps)
        x = raw * shrink * tl.load(gains + channels)
    if angles is not None:
        partner, angle, leads = _partners(channels, ROTARY, INTERLEAVED)
        other = tl.load(source + partner, inside, 0.0).to(tl.float32)
        if norms is not None:
            other = other * shrink * tl.load(gains + partner)
        angles += tl.load(positions + token).to(tl.int64) * ROTARY + angle
        cos, sin = tl.load(angles), tl.load(angles + ROTARY // 2)
        x = tl.where(channels < ROTARY, x * cos + tl.where(leads, -other, other) * sin, x)

    tl.store(queries + (token * HEADS + heads) * DIM + channels, x, is_query)
    entry = tl.where(is_value, raw * (1 / v_scale), x * (1 / k_scale))
    slot = ((row // PAGE * 2 * KV_HEADS + heads - HEADS) * PAGE + row % PAGE) * DIM
    tl.store(cache + slot + channels, entry.to(cache.dtype.element_ty), inside & ~is_query)


def append(
    qkv: Tensor,
    first_token: int,
    cache: Tensor,
    batch: PagedBatch,
    spec: AttentionSpec,
    norms: Tensor | None,
    target: Target,
) -> Tensor:
    """From `first_token` on, store keys and values and give the queries. `norms` is q's, then k's."""
    queries = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
    rope = spec.rope
    launch(
        _append, (len(qkv) - first_token, triton.cdiv(spec.heads + 2 * spec.kv_heads, HEADS_AT_ONCE)), target,
        qkv, qkv.stride(0), first_token, queries, cache, batch.positions, batch.cache_rows,
        rope and rope.table, norms, spec.eps, *(spec.kv_scales or (1.0, 1.0)), spec.heads, spec.kv_heads,
        spec.head_dim, spec.page_size, rope.dims if rope else 0, bool(rope and rope.interleaved),
        HEADS_AT_ONCE, num_warps=2,
    )  # fmt: skip
    return queries
