# mypy: allow-untyped-defs
"""Weight absorption for MLA's MQA mode: the cache append, and each head's GEMMs into and out of the latent.

`absorb_q` takes [tokens, key_dim] to [tokens, rank] for each head, and `project_v` [tokens, rank] to [tokens,
value_dim]. For few tokens both are bound by reading the weights, which they fetch ahead of `pdl_wait`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer
from moeserve_kernels.formats.latent_cache import LatentCache
from moeserve_kernels.formats.triton_latent_cache import PageLayout, store_row, store_tail
from moeserve_kernels.ops.attention.common.triton_rope import rotate
from moeserve_kernels.ops.attention.mla.reference import MlaSpec
from moeserve_kernels.runtime.triton_common import pdl_wait, prefetch, prefetch_rows, store_rows
from moeserve_kernels.runtime.triton_launch import launch

FEW_TOKENS = tl.constexpr(16)


class NewRows(NamedTuple):
    """Some tokens' latents, and their places in the cache. The places are read ahead of `pdl_wait`."""

    latents: Tensor
    positions: Tensor  # for RoPE
    rows: Tensor
    cache: LatentCache
    scale: float

    def of_tokens(self, tokens: slice) -> "NewRows":
        return NewRows(
            self.latents[tokens], self.positions[tokens], self.rows[tokens], self.cache, self.scale
        )

    def arguments(self, spec: MlaSpec) -> tuple[Any, ...]:
        return (
            self.latents, self.latents.stride(0), self.positions, self.rows, self.cache.pages,
            spec.latent_norm, spec.rope.table, spec.eps, 1 / self.scale,
        )  # fmt: skip


def append(new: NewRows, spec: MlaSpec, target: Target) -> None:
    launch(
        _append, (len(new.latents),), target, *new.arguments(spec), PAGE=PageLayout.of(new.cache),
        INTERLEAVED=spec.rope.interleaved, num_warps=1,
    )  # fmt: skip


def append_and_absorb_q(new: NewRows, queries: Tensor, spec: MlaSpec, target: Target) -> Tensor:
    """Gives queries that score a cached row directly: [tokens, heads, rank + rope]."""
    tokens, block, columns = (
        len(queries),
        _token_block(len(queries), target),
        min(spec.rank, 128 if spec.key_dim <= 128 else 64),
    )
    absorbed, across = queries.new_empty(tokens, spec.heads, spec.rank + spec.rope.dims), spec.rank // columns
    # Beyond the heads, there is a program for each token's append.
    grid = across, triton.cdiv(tokens, block), spec.heads + triton.cdiv(min(tokens, block), across)
    launch(
        _absorb_q, grid, target, *new.arguments(spec), queries, queries.stride(0), spec.expansion, absorbed,
        tokens, PAGE=PageLayout.of(new.cache), INTERLEAVED=spec.rope.interleaved, HEADS=spec.heads,
        KEY=spec.key_dim, DEPTH=triton.next_power_of_2(spec.key_dim), VALUE=spec.value_dim, TOKENS=block,
        COLUMNS=columns,
    )  # fmt: skip
    return absorbed


def project_v(
    mixed: Tensor, gain: float, output: ActivationBuffer, first_row: int, spec: MlaSpec, target: Target
) -> None:
    """Take [tokens, heads, rank] to each head's values, in the rows of `output` from `first_row` on."""
    tokens, block = len(mixed), _token_block(len(mixed), target)
    # Hopper has room for all of a head's weights, which can then arrive before the previous kernel ends.
    whole = target.capability == 90 and block == FEW_TOKENS.value and spec.value_dim <= 128
    launch(
        _project_v, (triton.cdiv(tokens, block), spec.heads), target, mixed, spec.expansion, output.tensors,
        tokens, first_row, gain, HEADS=spec.heads, KEY=spec.key_dim, VALUE=spec.value_dim, RANK=spec.rank,
        TOKENS=block, DEPTH=spec.rank if whole else min(spec.rank, 64, 8192 // spec.value_dim),
        **output.constants, num_warps=8 if whole else 4, num_stages=4,
    )  # fmt: skip


def _token_block(tokens: int, target: Target) -> int:
    return FEW_TOKENS.value if tokens <= FEW_TOKENS.value and not target.deterministic else 64


@triton.jit
def _append_token(
    token, latents, stride, positions, cache_rows, pages, norm, table, eps, gain, PAGE: tl.constexpr,
    INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    RANK: tl.constexpr = PAGE.format.body
    columns, tail = tl.arange(0, RANK), tl.arange(0, PAGE.format.tail)
    token = token.to(tl.int64)
    weight, row = tl.load(norm + columns), tl.load(cache_rows + token)
    position = tl.load(positions + token + tl.arange(0, 1))
    _prefetch_angles(table, position, PAGE.format.tail, PDL)
    pdl_wait(PDL)
    latent = tl.load(latents + token * stride + columns).to(tl.float32)
    key = tl.load(latents + token * stride + RANK + tail[None, :]).to(tl.float32)
    key = rotate(key, table, position, INTERLEAVED, key.shape[1])
    store_row(pages, row, latent * tl.rsqrt(tl.sum(latent * latent) / RANK + eps) * weight * gain, PAGE)
    store_tail(pages, row, key * gain, tail[None, :], PAGE)


@triton.jit
def _load_weights(pointers, TOKENS: tl.constexpr):
    """A few tokens read them only once, so L2 should drop them before anything else."""
    return tl.load(pointers, eviction_policy="evict_first" if TOKENS == FEW_TOKENS else "")


@triton.jit
def _prefetch_angles(table, positions, ROPE: tl.constexpr, PDL: tl.constexpr):
    if PDL:
        prefetch(table + positions[:, None].to(tl.int64) * ROPE + tl.arange(0, ROPE // 8)[None, :] * 8)


@triton.jit(do_not_specialize=["positions", "cache_rows"])
def _append(
    latents, stride, positions, cache_rows, pages, norm, table, eps, gain, PAGE: tl.constexpr,
    INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _append_token(
        tl.program_id(0), latents, stride, positions, cache_rows, pages, norm, table, eps, gain, PAGE,
        INTERLEAVED, PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions", "cache_rows", "tokens"])
def _absorb_q(
    latents, latent_stride, positions, cache_rows, pages, norm, table, eps, gain, queries, stride, expansion,
    absorbed, tokens, PAGE: tl.constexpr, INTERLEAVED: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr,
    DEPTH: tl.constexpr, VALUE: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    RANK: tl.constexpr = PAGE.format.body
    ROPE: tl.constexpr = PAGE.format.tail
    head, first = tl.program_id(2), tl.program_id(1) * TOKENS
    if head >= HEADS:
        appended = first + (head - HEADS) * tl.num_programs(0) + tl.program_id(0)
        if appended < tl.minimum(tokens, first + TOKENS):
            _append_token(
                appended, latents, latent_stride, positions, cache_rows, pages, norm, table, eps, gain, PAGE,
                INTERLEAVED, PDL,
            )  # fmt: skip
        return
    # Rows past KEY are the first of the head's value weights, and meet zeros of the query.
    depth, columns = tl.arange(0, DEPTH), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    weight = _load_weights(expansion + (head * (KEY + VALUE) + depth[:, None]) * RANK + columns, TOKENS)
    token = (first + tl.arange(0, TOKENS)).to(tl.int64)
    position = tl.load(positions + token, token < tokens, 0)
    if tl.program_id(0) == 0:
        _prefetch_angles(table, position, ROPE, PDL)
    pdl_wait(PDL)
    live = token[:, None] < tokens
    source = queries + token[:, None] * stride + head * (KEY + ROPE)
    target = absorbed + (token[:, None] * HEADS + head) * (RANK + ROPE)
    query = tl.load(source + depth[None, :], live & (depth[None, :] < KEY), 0.0)
    if tl.program_id(0) == 0:
        tail = tl.arange(0, ROPE)[None, :]
        turning = tl.load(source + KEY + tail, live, 0.0).to(tl.float32)
        tl.store(
            target + RANK + tail, rotate(turning, table, position, INTERLEAVED, ROPE).to(tl.bfloat16), live
        )
    tl.store(target + columns, tl.dot(query, weight).to(tl.bfloat16), live)


@triton.jit(do_not_specialize=["tokens", "first_row"])
def _project_v(
    mixed, expansion, output, tokens, first_row, gain, HEADS: tl.constexpr, KEY: tl.constexpr,
    VALUE: tl.constexpr, RANK: tl.constexpr, TOKENS: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, depth = tl.program_id(1), tl.arange(0, DEPTH)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    source = mixed + (token[:, None].to(tl.int64) * HEADS + head) * RANK + depth[None, :]
    rows = expansion + (head * (KEY + VALUE) + KEY + tl.arange(0, VALUE)) * RANK
    if DEPTH == RANK:
        weights = _load_weights(rows[None, :] + depth[:, None], TOKENS)
        pdl_wait(PDL)
        values = tl.dot(tl.load(source, token[:, None] < tokens, 0.0), weights)
    else:
        if PDL and tl.program_id(0) == 0:
            prefetch_rows(rows, 2 * RANK)
        pdl_wait(PDL)
        values = tl.zeros((TOKENS, VALUE), tl.float32)
        for start in range(0, RANK, DEPTH):
            x = tl.load(source + start, token[:, None] < tokens, 0.0)
            values = tl.dot(x, tl.load(rows[None, :] + depth[:, None] + start), values)
    store_rows(
        values * gain,
        output,
        first_row + token,
        token < tokens,
        head * VALUE,
        HEADS * VALUE,
        GROUP,
        POWER_OF_TWO,
    )
