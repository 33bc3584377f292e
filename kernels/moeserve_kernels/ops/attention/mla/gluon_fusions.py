# mypy: allow-untyped-defs
"""The start and the end of a token in gluon_attend.py, with the norm, RoPE and FP8 cast that V4 has there.

Each would otherwise be a pass over [tokens, 64, 512] values, bound by memory. A warpgroup's outputs pass
through the stage that held the last values, so that they go out in whole rows.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moeserve_kernels.ops.attention.mla.gluon_common import COPIED, quantize_rows, signal, sync_group
from moeserve_kernels.ops.attention.mla.gluon_gather import HALF, SIZE, TAIL, VALUE_DIM

# A piece is this many heads by one group of FP8 values.
HEADS, GROUP = gl.constexpr(32), gl.constexpr(128)
PIECE = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _rotate(x, angles, SIGN: gl.constexpr):
    """RoPE on adjacent pairs of a tile's last TAIL channels, in float32. Its rows share their `angles`."""
    a, b = x.to(gl.float32).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    pair = gl.arange(0, x.shape[1] // 2, gl.SliceLayout(0, a.type.layout))[None, :] - (x.shape[1] - TAIL) // 2
    cos, sin = (
        gl.load(angles + pair, pair >= 0, 1.0),
        SIGN * gl.load(angles + TAIL // 2 + pair, pair >= 0, 0.0),
    )
    rotated = gl.join(a * cos - b * sin, b * cos + a * sin).reshape(x.shape)
    return gl.convert_layout(rotated, x.type.layout, assert_trivial=True)


@gluon.jit
def find_angles(table, positions, token):
    """A token's row of the RoPE table, which starts on its way to L1."""
    angles = table + gl.load(positions + token).to(gl.int64) * TAIL
    lines = angles + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) % 8 * (TAIL // 8)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; mov.b32 $0, 0;", "=r,l", [lines], gl.int32, False, 1)
    return angles


@gluon.jit
def rotate_query(right, angles):
    tail = right.slice(HALF - TAIL, TAIL, dim=1)
    tail.store(_rotate(tail.load(COPIED), angles, 1.0).to(gl.bfloat16))
    fence_async_shared()
    sync_group()


@gluon.jit
def query_gains(left, right, eps, LAYOUT: gl.constexpr):
    """What scales each head to a mean square of 1. The sums of squares are the diagonal of Q times Q."""
    products = gl.zeros([SIZE, SIZE], gl.float32, LAYOUT)
    products = warpgroup_mma(left, left.permute((1, 0)), products, use_acc=False, is_async=True)
    products = warpgroup_mma_wait(
        0, deps=[warpgroup_mma(right, right.permute((1, 0)), products, is_async=True)]
    )
    rows, columns = (
        gl.arange(0, SIZE, gl.SliceLayout(1, LAYOUT)),
        gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT)),
    )
    squares = gl.sum(gl.where(rows[:, None] == columns[None, :], products, 0.0), axis=1)
    return gl.rsqrt(squares / VALUE_DIM + eps)


@gluon.jit
def write_half(
    sums, mass, staging, free, result, heads, token, angles, scales, POWER_OF_TWO: gl.constexpr,
    FIRST: gl.constexpr,
):  # fmt: skip
    """Normalise and store the channels from FIRST on. `result` points at the token's first head."""
    sync_group()  # every warp's last GEMM has read the values that `staging` held
    staging.store((sums * gl.where(mass == 0, 0.0, 1 / mass)[:, None]).to(gl.bfloat16))
    sync_group()
    pieces = ()  # type: tuple
    for i in gl.static_range(SIZE // HEADS * HALF // GROUP):
        pieces += (
            staging.slice(i % 2 * HEADS, HEADS, dim=0).slice(i // 2 * GROUP, GROUP, dim=1).load(PIECE),
        )
    signal(free)
    for i in gl.static_range(len(pieces)):
        head = gl.program_id(0) * SIZE + i % 2 * HEADS + gl.arange(0, HEADS, gl.SliceLayout(1, PIECE))
        columns = FIRST + i // 2 * GROUP + gl.arange(0, GROUP, gl.SliceLayout(0, PIECE))[None, :]
        x = pieces[i]
        if angles is not None and i // 2 == 1:
            x = _rotate(x, angles, -1.0)
        if scales is not None:
            quantized, scale = quantize_rows(x, POWER_OF_TWO)
            row = gl.cast(token, gl.int64) * heads + head
            gl.store(scales + row * (VALUE_DIM // GROUP) + (FIRST // GROUP + i // 2), scale, head < heads)
            x = quantized
        else:
            x = x.to(gl.bfloat16)
        gl.store(gl.multiple_of(result, 16) + head[:, None] * VALUE_DIM + columns, x, head[:, None] < heads)
