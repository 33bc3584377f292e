# mypy: allow-untyped-defs
"""Head norms, RoPE and the cache append, in one pass over the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.gqa.reference import AttentionSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

HEADS_AT_ONCE = 8


@triton.jit
def _partners(channels, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For each channel: the one it turns with, their angle's index, and whether it leads the pair."""
    if INTERLEAVED:
        partner, angle, leads = channels ^ 1, channels % ROTARY // 2, channels % 2 == 0
    else:
        HALF: tl.constexpr = ROTARY // 2
        partner, angle, leads = (channels + HALF) % ROTARY, channels % HALF, channels < HALF
        if HALF % 8 == 0:  # unless told so, the compiler loads channels one by one
            partner = tl.max_contiguous(tl.multiple_of(partner, [1, 8]), [1, 8])
            angle = tl.max_contiguous(tl.multiple_of(angle, [1, 8]), [1, 8])
    return partner, angle, leads


@triton.jit
def _turned(
    source, inside, gains, angles, position, eps, DIM: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The heads at `source`, normalised and rotated. Gains and angles are combined once for them all."""
    channels = tl.arange(0, DIM)[None, :]
    raw = tl.load(source + channels, inside, 0.0).to(tl.float32)
    own = 1.0 if gains is None else tl.load(gains + channels)
    if angles is None:
        x = raw * own
    else:
        partner, angle, leads = _partners(channels, ROTARY, INTERLEAVED)
        angles += position.to(tl.int64) * ROTARY + angle
        cos, sin = tl.load(angles), tl.load(angles + ROTARY // 2)
        crossed = tl.where(leads, -sin, sin) * (1.0 if gains is None else tl.load(gains + partner))
        own, crossed = own * tl.where(channels < ROTARY, cos, 1.0), tl.where(channels < ROTARY, crossed, 0.0)
        x = raw * own + tl.load(source + partner, inside, 0.0).to(tl.float32) * crossed
    if gains is not None:
        x *= tl.rsqrt(tl.sum(raw * raw, axis=1, keep_dims=True) / DIM + eps)
    return x


@triton.jit(do_not_specialize=["first_token", "positions", "cache_rows"])
def _append(
    qkv, stride, first_token, queries, cache, positions, cache_rows, angles, norms, eps, k_scale, v_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes BLOCK of a token's queries, or half as many of its keys and their values."""
    token = first_token + tl.program_id(0).to(tl.int64)
    channels, key_block = tl.arange(0, DIM)[None, :], tl.program_id(1) - (HEADS + BLOCK - 1) // BLOCK
    pdl_wait(PDL)
    position, qkv = tl.load(positions + token), qkv + token * stride
    if key_block < 0:
        heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
        query = _turned(
            qkv + heads * DIM, heads < HEADS, norms, angles, position, eps, DIM, ROTARY, INTERLEAVED
        )
        tl.store(queries + (token * HEADS + heads) * DIM + channels, query, heads < HEADS)
    else:
        kv_heads = (key_block * (BLOCK // 2) + tl.arange(0, BLOCK // 2))[:, None]
        source, inside = qkv + (HEADS + kv_heads) * DIM, kv_heads < KV_HEADS
        row = tl.load(cache_rows + token)
        value = tl.load(source + KV_HEADS * DIM + channels, inside, 0.0).to(tl.float32)
        gains = None if norms is None else norms + DIM
        key = _turned(source, inside, gains, angles, position, eps, DIM, ROTARY, INTERLEAVED)
        page = cache + (row // PAGE).to(tl.int64) * (2 * KV_HEADS * PAGE * DIM)
        places = page + (kv_heads * PAGE + row % PAGE) * DIM + channels
        tl.store(places, (key * (1 / k_scale)).to(cache.dtype.element_ty), inside)
        tl.store(places + KV_HEADS * PAGE * DIM, (value * (1 / v_scale)).to(cache.dtype.element_ty), inside)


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
    programs = triton.cdiv(spec.heads, HEADS_AT_ONCE) + triton.cdiv(2 * spec.kv_heads, HEADS_AT_ONCE)
    launch(
        _append, (len(qkv) - first_token, programs), target,
        qkv, qkv.stride(0), first_token, queries, cache, batch.positions, batch.cache_rows,
        rope and rope.table, norms, spec.eps, *(spec.kv_scales or (1.0, 1.0)), spec.heads, spec.kv_heads,
        spec.head_dim, spec.page_size, rope.dims if rope else 0, bool(rope and rope.interleaved),
        HEADS_AT_ONCE, num_warps=1,
    )  # fmt: skip
    return queries
