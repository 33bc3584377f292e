# mypy: allow-untyped-defs
"""The producer warpgroup of gluon_attend.py: it gathers queries and tiles of 64 rows into shared memory.

BF16 rows are copied asynchronously. Quantised ones pass through registers, and widening them is the bound.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from moeserve_kernels.formats.triton_latent_cache import (
    RUN,
    fetch_body,
    fetch_tail,
    locate,
    to_bfloat16,
    widen_body,
    widen_scale,
)
from moeserve_kernels.ops.attention.mla.gluon_common import COPIED, copy_rows, publish
from moeserve_kernels.ops.attention.mla.triton_attend import find_rows
from moeserve_kernels.ops.attention.mla.triton_split_kv import program_tokens, token_share

SIZE = gl.constexpr(64)  # heads in a program, rows in a tile, and channels in a strip
VALUE_DIM = gl.constexpr(512)
HALF = gl.constexpr(256)
TAIL = gl.constexpr(64)
STAGES = gl.constexpr(2)
# A thread loads a run of quantised channels at a time.
WIDENED = gl.constexpr(gl.BlockedLayout([1, 1, RUN.value], [8, 4, 1], [4, 1, 1], [2, 1, 0]))


def _widening(scaling: str) -> gl.constexpr:
    """PTX from four E4M3 bytes, and a scale in a high and a low part, to two pairs of bfloat16.

    With its exponent in the lowest bits of a bfloat16's, a byte is its value over 2^120.
    """
    pairs = (
        f"prmt.b32 x, $2, 0, {bytes_with_signs}; shl.b32 x, x, 4; and.b32 x, x, 0x87F087F0;"
        f"mul.rn.bf16x2 x, x, unit; {scaling.format(out=f'y{i}', high=f'${3 + i}', low=f'${5 + i}')}"
        for i, bytes_with_signs in enumerate(("0x9180", "0xB3A2"))
    )
    body = "".join(pairs)
    return gl.constexpr(
        f"{{.reg .b32 x, y0, y1, unit; mov.b32 unit, 0x7B807B80; {body} mov.b32 $0, y0; mov.b32 $1, y1;}}"
    )


_EXACTLY = _widening("mul.rn.bf16x2 {out}, x, {high};")
_WITH_MANTISSA = _widening("mul.rn.bf16x2 {out}, x, {low}; fma.rn.bf16x2 {out}, x, {high}, {out};")


@gluon.jit
def tile_range(plan, token):
    """As `token_share`, but an empty share gets a tile of no rows, for its result to go out through."""
    by_token, by_program, extra_tiles = plan
    first, end, count, row = token_share(by_token, by_program, token, extra_tiles, SIZE)
    empty = end <= first
    return (
        gl.where(empty, extra_tiles, first),
        gl.where(empty, extra_tiles + 1, end),
        gl.where(empty, 0, count),
        row,
    )


@gluon.jit
def _copy(left, right, tail, source, live, HAS_TAIL: gl.constexpr):
    """Start copying rows of bfloat16. Those that are not live become zeros."""
    half = gl.arange(0, HALF, gl.SliceLayout(0, COPIED))[None, :]
    source = gl.multiple_of(source, [16, 16])
    copy_rows(left, source + half, live, cache_modifier=".cg")
    copy_rows(right, source + (HALF + half), live, cache_modifier=".cg")
    if HAS_TAIL:
        columns = VALUE_DIM + gl.arange(0, TAIL, gl.SliceLayout(0, COPIED))[None, :]
        copy_rows(tail, source + columns, live, cache_modifier=".cg")


@gluon.jit
def _fill(tiles, step, pages, rows, PAGE: gl.constexpr):
    """Bring `rows` into this step's stage, once its last readers have left it."""
    FORMAT: gl.constexpr = PAGE.format
    STRIPS: gl.constexpr = FORMAT.body // SIZE
    left, right, tail, bias, _full, free = tiles
    stage = step % STAGES
    records, scales = locate(pages, gl.maximum(rows, 0), PAGE)
    if FORMAT.body_type == "bfloat16":
        mbarrier.wait(free.index(stage), step // STAGES & 1 ^ 1)
        source, live = records.to(gl.pointer_type(gl.bfloat16))[:, None], rows[:, None] >= 0
        _copy(
            left.index(stage),
            right.index(stage),
            tail.index(stage),
            source,
            live,
            FORMAT.channels > VALUE_DIM,
        )
    else:
        records, scales, live = (
            records[:, None][:, :, None],
            scales[:, None][:, :, None],
            rows[:, None][:, :, None] >= 0,
        )
        runs = gl.arange(0, SIZE // RUN, gl.SliceLayout(0, gl.SliceLayout(2, WIDENED)))[None, :][:, :, None]
        within = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(1, WIDENED)))[None, :][:, None, :]
        # All loads are under way before the wait, so their latency passes while the stage is still in use.
        fetched = ()  # type: tuple
        for strip in gl.static_range(STRIPS):
            fetched += (fetch_body(records, scales, live, strip * (SIZE // RUN) + runs, within, FORMAT),)
        if FORMAT.tail:
            last = fetch_tail(gl.multiple_of(records, [16, 16, 16]), live, runs * RUN + within, FORMAT)
        mbarrier.wait(free.index(stage), step // STAGES & 1 ^ 1)
        for strip in gl.static_range(STRIPS):
            _store_strip(tiles, stage, _widen(*fetched[strip], within, FORMAT), strip)
        if FORMAT.tail:
            _store_strip(tiles, stage, to_bfloat16(last), STRIPS)
    bias.index(stage).store(gl.where(rows >= 0, 0.0, float("-inf")))


@gluon.jit
def _widen(stored, scale, within, FORMAT: gl.constexpr):
    """As `widen_body`. Conversions are slow instructions, so E4M3 goes by shifts and packed products."""
    if FORMAT.body_type == "e4m3":
        scale = widen_scale(scale, FORMAT)
        high = scale.to(gl.bfloat16)
        low = (scale - high.to(gl.float32)).to(gl.bfloat16)
        SCALING: gl.constexpr = (
            _WITH_MANTISSA if FORMAT.group and FORMAT.scale_type == "float32" else _EXACTLY
        )
        x = gl.inline_asm_elementwise(
            SCALING, "=r,=r,r,r,r,r,r", [stored.to(gl.uint8, bitcast=True), high, low], gl.bfloat16, True, 4
        )
    else:
        x = widen_body(stored, scale, within, FORMAT)
    return x


@gluon.jit
def _store_strip(tiles, stage, x, STRIP: gl.constexpr):
    buffer = tiles[STRIP * SIZE // HALF].index(stage)
    buffer.slice(STRIP * SIZE % HALF, SIZE, dim=1).store(x.reshape(SIZE, SIZE))


@gluon.jit
def _rows(tile, extra_tiles, index, count, extra_index, extra_width, PAGE: gl.constexpr, PAGED: gl.constexpr):
    if PAGE.format.body_type == "bfloat16":
        keys = gl.arange(0, SIZE, gl.SliceLayout(1, COPIED))
    else:
        keys = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, WIDENED)))
    if extra_index is not None and tile < extra_tiles:
        rows = find_rows(extra_index, tile * SIZE + keys, extra_width, PAGE, False)
    else:
        rows = find_rows(index, (tile - extra_tiles) * SIZE + keys, count, PAGE, PAGED)
    return rows


@gluon.jit
def gather(
    plan, query, tiles, queries, query_stride, heads, pages, index, index_stride, extra_pages, extra_index,
    extra_stride, extra_width, PAGE: gl.constexpr, EXTRA: gl.constexpr, PAGED: gl.constexpr,
):  # fmt: skip
    CHANNELS: gl.constexpr = PAGE.format.channels
    _, by_program, extra_tiles = plan
    query_left, query_right, query_tail, query_free = query
    full = tiles[4]
    head = gl.program_id(0) * SIZE + gl.arange(0, SIZE, gl.SliceLayout(1, COPIED))[:, None]
    step = 0
    first_token, end_token = program_tokens(by_program)
    for token in range(first_token, end_token):
        first, end, count, row = tile_range(plan, token)
        own = index + row * index_stride
        extra = None if extra_index is None else extra_index + gl.cast(token, gl.int64) * extra_stride
        rows = _rows(first, extra_tiles, own, count, extra, extra_width, PAGE, PAGED)
        mbarrier.wait(query_free, (token - first_token) & 1 ^ 1)
        source = queries + gl.cast(token, gl.int64) * query_stride + head * CHANNELS
        _copy(query_left, query_right, query_tail, source, head < heads, CHANNELS > VALUE_DIM)
        for tile in range(first, end):
            following = _rows(tile + 1, extra_tiles, own, count, extra, extra_width, PAGE, PAGED)
            if extra_index is not None and tile < extra_tiles:
                _fill(tiles, step, extra_pages, rows, EXTRA)
            else:
                _fill(tiles, step, pages, rows, PAGE)
            # The stage is full when the copies have landed too, the query's among them.
            publish(full.index(step % STAGES))
            rows = following
            step += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
