# mypy: allow-untyped-defs
"""Head norms, RoPE and the cache append in one pass over the QKV projection, bound by memory bandwidth.

A program of one warp takes eight of a token's query heads, or four of its key heads and their values.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.paging import PagedBatch
from moeserve_kernels.ops.attention.common.triton_rope import rotate
from moeserve_kernels.ops.attention.gqa.reference import AttentionSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

HEADS_AT_ONCE = 8


@triton.jit
def normed_and_rotated(x, gains, angles, positions, eps, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For float32 [heads, channels]. `gains` and `angles` may be None."""
    if gains is not None:
        x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / x.shape[1] + eps)
        x *= tl.load(gains + tl.arange(0, x.shape[1])[None, :])
    if angles is not None:
        x = rotate(x, angles, positions, INTERLEAVED, ROTARY)
    return x


@triton.jit(do_not_specialize=["first_token", "positions", "cache_rows"])
def _append(
    qkv, stride, first_token, queries, cache, positions, cache_rows, angles, norms, eps, k_scale, v_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0).to(tl.int64)
    channels, key_block = tl.arange(0, DIM)[None, :], tl.program_id(1) - (HEADS + BLOCK - 1) // BLOCK
    pdl_wait(PDL)
    position, qkv = tl.load(positions + token) + tl.arange(0, 1), qkv + token * stride
    if key_block < 0:
        heads = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[:, None]
        query = tl.load(qkv + heads * DIM + channels, heads < HEADS, 0.0).to(tl.float32)
        query = normed_and_rotated(query, norms, angles, position, eps, ROTARY, INTERLEAVED)
        tl.store(queries + (token * HEADS + heads) * DIM + channels, query, heads < HEADS)
    else:
        kv_heads = (key_block * (BLOCK // 2) + tl.arange(0, BLOCK // 2))[:, None]
        source, inside = qkv + (HEADS + kv_heads) * DIM, kv_heads < KV_HEADS
        row = tl.load(cache_rows + token)
        value = tl.load(source + KV_HEADS * DIM + channels, inside, 0.0).to(tl.float32)
        gains = None if norms is None else norms + DIM
        key = tl.load(source + channels, inside, 0.0).to(tl.float32)
        key = normed_and_rotated(key, gains, angles, position, eps, ROTARY, INTERLEAVED)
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
    """From `first_token` on, store keys and values and give the queries. `norms` is q's, then k's.

    The queries are FP16 for an FP8 cache, since FP8 widens to that in one instruction.
    """
    queries = qkv.new_empty(
        len(qkv), spec.heads * spec.head_dim, dtype=torch.float16 if spec.kv_scales else None
    )
    rope = spec.rope
    programs = triton.cdiv(spec.heads, HEADS_AT_ONCE) + triton.cdiv(2 * spec.kv_heads, HEADS_AT_ONCE)
    launch(
        _append, (len(qkv) - first_token, programs), target,
        qkv, qkv.stride(0), first_token, queries, cache, batch.rope_positions, batch.cache_rows,
        rope and rope.table, norms, spec.eps, *(spec.kv_scales or (1.0, 1.0)), spec.heads, spec.kv_heads,
        spec.head_dim, spec.page_size, rope.dims if rope else 0, bool(rope and rope.interleaved),
        HEADS_AT_ONCE, num_warps=1,
    )  # fmt: skip
    return queries
