# mypy: allow-untyped-defs
"""Device functions that read and write a latent cache's rows, in any `CacheFormat`."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moeserve_kernels.formats import latent_cache
from moeserve_kernels.formats.latent_cache import CacheFormat, LatentCache
from moeserve_kernels.runtime.triton_common import FP8_MAX

# Channels that are read together. No format has smaller groups, so a run has one scale.
RUN = tl.constexpr(16)
SMALLEST_PEAK = tl.constexpr(latent_cache.SMALLEST_PEAK)
SMALLEST_E4M3 = tl.constexpr(latent_cache.SMALLEST_E4M3)
E2M1_MAX = tl.constexpr(latent_cache.E2M1_MAX)


@dataclass(frozen=True)
class PageLayout:
    """All that a kernel knows of a cache when it is compiled."""

    format: CacheFormat
    rows: int
    stride: int
    scale_offset: int
    scale_stride: int

    @classmethod
    def of(cls, cache: LatentCache) -> "PageLayout":
        return cls(
            cache.format, cache.page_rows, cache.pages.stride(0), *cache.format.scale_place(cache.page_rows)
        )


def format_refusal(format: CacheFormat) -> str | None:
    """Why these functions cannot handle a format that was resized, if they cannot.

    Records must be aligned for the widest load, since Triton overrates the alignment of a paged row.
    """
    if format.body % RUN.value or format.group % RUN.value or format.record_bytes % RUN.value:
        return "needs rows and groups in whole runs of 16"
    return powers_of_two(format.group or RUN.value, format.tail or RUN.value)


def powers_of_two(*widths: int) -> str | None:
    return (
        "needs widths that are powers of two, from 16" if any(n < 16 or n & (n - 1) for n in widths) else None
    )


@triton.jit
def locate(pages, rows, PAGE: tl.constexpr):
    """Byte pointers to the records of `rows`, and to their scales."""
    page = pages + (rows // PAGE.rows).to(tl.int64) * PAGE.stride
    within = rows % PAGE.rows
    return page + within * PAGE.format.record_bytes, page + PAGE.scale_offset + within * PAGE.scale_stride


@triton.constexpr_function
def pointer_to(element):
    types = {"float32": tl.float32, "bfloat16": tl.bfloat16, "e4m3": tl.float8e4nv, "ue8m0": tl.uint8}
    return tl.pointer_type(types[element])


@triton.jit
def _scale_pointers(scales, groups, FORMAT: tl.constexpr):
    LANES: tl.constexpr = FORMAT.scale_lanes
    return (
        scales.to(pointer_to(FORMAT.scale_type)) + groups % LANES * (FORMAT.groups // LANES) + groups // LANES
    )


@triton.jit
def fetch_body(records, scales, live, runs, within, FORMAT: tl.constexpr):
    """Stored values [rows, runs, RUN] and their scales. The arguments span one of those axes each."""
    live &= runs < FORMAT.body // RUN
    if FORMAT.body_type == "e2m1":
        stored = tl.load(records.to(tl.pointer_type(tl.int64)) + runs, live, 0)
    else:
        stored = tl.load(records.to(pointer_to(FORMAT.body_type)) + (runs * RUN + within), live, 0.0)
    scale = 1.0
    if FORMAT.group:
        scale = tl.load(_scale_pointers(scales, runs // (FORMAT.group // RUN), FORMAT), live, 0.0)
    return stored, scale


@triton.jit
def widen_body(stored, scale, within, FORMAT: tl.constexpr):
    """What `fetch_body` gave, in bfloat16."""
    if FORMAT.body_type == "e2m1":
        # With its exponent in the lowest bits of a float32's, a code is its value over 2^126.
        codes = (stored >> (4 * within)).to(tl.int32)
        x = ((codes & 7) << 22 | (codes & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    else:
        x = stored.to(tl.float32)
    return (x * widen_scale(scale, FORMAT)).to(tl.bfloat16)


@triton.jit
def widen_scale(scale, FORMAT: tl.constexpr):
    if FORMAT.scale_type == "ue8m0":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return scale.to(tl.float32)


@triton.jit
def fetch_tail(records, live, columns, FORMAT: tl.constexpr):
    inside = live & (columns >= 0) & (columns < FORMAT.tail)
    return tl.load((records + FORMAT.tail_offset).to(pointer_to(FORMAT.tail_type)) + columns, inside, 0.0)


@triton.jit
def to_bfloat16(x):
    """Through float32, since the direct conversion from FP8 takes a slow instruction for each value."""
    if x.dtype != tl.bfloat16:
        x = x.to(tl.float32).to(tl.bfloat16)
    return x


@triton.jit
def load_rows(pages, rows, PAGE: tl.constexpr, WIDTH: tl.constexpr):
    """The first WIDTH channels of `rows` in bfloat16, with zeros for negative rows."""
    FORMAT: tl.constexpr = PAGE.format
    records, scales = locate(pages, rows, PAGE)
    live, columns = rows[:, None] >= 0, tl.arange(0, WIDTH)[None, :]
    if FORMAT.group:
        runs, within = tl.arange(0, WIDTH // RUN)[None, :, None], tl.arange(0, RUN)[None, None, :]
        stored, scale = fetch_body(
            records[:, None, None], scales[:, None, None], live[:, :, None], runs, within, FORMAT
        )
        x = widen_body(stored, scale, within, FORMAT).reshape(rows.shape[0], WIDTH)
    else:
        x = to_bfloat16(tl.load(records[:, None].to(pointer_to(FORMAT.body_type)) + columns, live, 0.0))
    if FORMAT.body < WIDTH:
        tail = to_bfloat16(fetch_tail(records[:, None], live, columns - FORMAT.body, FORMAT))
        x = tl.where(columns < FORMAT.body, x, tail)
    return x


@triton.jit
def load_tails(pages, rows, PAGE: tl.constexpr):
    FORMAT: tl.constexpr = PAGE.format
    records, _ = locate(pages, rows, PAGE)
    columns = tl.arange(0, FORMAT.tail)[None, :]
    return to_bfloat16(fetch_tail(records[:, None], rows[:, None] >= 0, columns, FORMAT))


@triton.jit
def store_row(pages, row, x, PAGE: tl.constexpr):
    """Write a row's first channels from float32 `x`: its body, and its tail too if `x` reaches that far."""
    FORMAT: tl.constexpr = PAGE.format
    record, scales = locate(pages, row, PAGE)
    columns = tl.arange(0, x.shape[0])
    if x.shape[0] > FORMAT.body:
        store_tail(pages, row, x, columns - FORMAT.body, PAGE)
    if FORMAT.group:
        x = _store_scales(scales, x.reshape(x.shape[0] // FORMAT.group, FORMAT.group), FORMAT).reshape(
            x.shape
        )
    if FORMAT.body_type == "e2m1":
        low, high = _e2m1_codes(x).reshape(x.shape[0] // 2, 2).split()
        pairs = tl.arange(0, x.shape[0] // 2)
        tl.store(record + pairs, (low | high << 4).to(tl.uint8), pairs < FORMAT.body_bytes)
    else:
        target = record.to(pointer_to(FORMAT.body_type))
        tl.store(target + columns, x.to(target.dtype.element_ty), columns < FORMAT.body)


@triton.jit
def store_tail(pages, row, x, columns, PAGE: tl.constexpr):
    record, _ = locate(pages, row, PAGE)
    target = (record + PAGE.format.tail_offset).to(pointer_to(PAGE.format.tail_type))
    tl.store(target + columns, x.to(target.dtype.element_ty), (columns >= 0) & (columns < PAGE.format.tail))


@triton.jit
def _store_scales(scales, x, FORMAT: tl.constexpr):
    """Write the scales of [groups, channels], and return `x` over them."""
    peaks = tl.max(tl.abs(x), axis=1)
    groups = tl.arange(0, x.shape[0])
    if FORMAT.body_type == "e2m1":
        stored = tl.maximum(peaks * (1 / E2M1_MAX), SMALLEST_E4M3).to(tl.float8e4nv)
    else:
        stored = tl.maximum(peaks, SMALLEST_PEAK) * (1 / FP8_MAX)
    scale = stored.to(tl.float32)
    if FORMAT.scale_type == "ue8m0":
        exponents = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scale = (exponents << 23).to(tl.float32, bitcast=True)
        stored = tl.where(groups < FORMAT.groups, exponents, 0).to(tl.uint8)
    tl.store(_scale_pointers(scales, groups, FORMAT), stored, groups < FORMAT.groups + FORMAT.scale_padding)
    return tl.div_rn(x, tl.broadcast_to(scale[:, None], x.shape))


@triton.jit
def _e2m1_codes(x):
    size = tl.abs(x)  # a tie goes to the even code
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return codes + (size > 2.5) + (size >= 3.5) + (size > 5.0) + tl.where(x < 0, 8, 0)
