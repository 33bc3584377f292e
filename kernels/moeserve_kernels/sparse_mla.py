"""Sparse latent attention, usable without the server. The names in `__all__` are public.

Decode and prefill are one call: every query token lists the cached rows that it sees.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moeserve_kernels.core.operation import K, Operation, Spec
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.latent_cache import FORMATS, CacheFormat, LatentCache
from moeserve_kernels.ops.attention.mla.keys import Keys
from moeserve_kernels.ops.attention.rotary import CACHE_WRITER, CacheWriterSpec
from moeserve_kernels.ops.attention.sparse_mla import SPARSE_MLA
from moeserve_kernels.ops.attention.sparse_mla.reference import SparseSpec

__all__ = ["open_cache", "page_bytes", "sparse_attention", "write_rows"]

VALUE_DIM = 512
ALIGNMENT = 16


def page_bytes(format: str, page_rows: int) -> int:
    """The size of a page of `page_rows` rows in the named format."""
    return _named(format).page_bytes(page_rows)


def open_cache(pages: Tensor, format: str, page_rows: int) -> LatentCache:
    """View a tensor whose first axis counts pages, of any type, as a cache in the named format."""
    layout = _named(format)
    _require(pages.dim() > 1 and pages[:1].is_contiguous(), "each page of a cache must be contiguous")
    as_bytes = pages.flatten(1).view(torch.uint8)
    needed = page_rows * layout.row_bytes
    _require(
        0 < needed <= as_bytes.shape[1] <= layout.page_bytes(page_rows),
        f"{page_rows} rows of {format} take {needed} bytes, but these pages have {as_bytes.shape[1]}",
    )
    aligned = as_bytes.data_ptr() % ALIGNMENT == 0 and as_bytes.stride(0) % ALIGNMENT == 0
    _require(aligned, f"pages must start at multiples of {ALIGNMENT} bytes")
    return LatentCache(as_bytes, layout, page_rows)


def write_rows(cache: LatentCache, rows: Tensor, values: Tensor) -> None:
    """Quantise `values` [n, channels] into the n int32 `rows` of a cache. Negative rows are skipped."""
    _check("values", values, (len(values), cache.format.channels), cache)
    _check("rows", rows, (len(values),), cache, torch.int32)
    target = Target.detect(values.device)
    _first(CACHE_WRITER, CacheWriterSpec(cache.format, cache.page_rows), target)(
        values.contiguous(), cache.pages, rows.contiguous()
    )


def sparse_attention(
    queries: Tensor,
    cache: LatentCache,
    rows: Tensor,
    scale: float,
    *,
    counts: Tensor | None = None,
    sinks: Tensor | None = None,
    extra_cache: LatentCache | None = None,
    extra_rows: Tensor | None = None,
    out: Tensor | None = None,
    deterministic: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attend from `queries` [tokens, heads, channels] to rows whose first 512 channels are their values.

    `rows` [tokens, n] int32 lists rows of `cache`, with -1 for none; rows past its end are not checked for.
    `counts` [tokens] int32 cuts those lists short. `extra_rows` lists rows of `extra_cache` that share the
    same softmax, and `sinks` [heads] float32 adds a score without a value to it.

    Returns the output [tokens, heads, 512] and the float32 log-sum-exp [tokens, heads], sinks included.
    A token that lists nothing gets zeros.
    """
    _require(queries.dim() == 3, "queries must be [tokens, heads, channels]")
    _require((extra_cache is None) == (extra_rows is None), "extra_cache and extra_rows go together")
    tokens, heads, _ = queries.shape
    caches = [cache, extra_cache] if extra_cache else [cache]
    for one in caches:
        _require(one.format.channels >= VALUE_DIM, f"{one.format.name} is not a format for attention")
        _check("queries", queries, (tokens, heads, one.format.channels), one)
    for name, lists in (("rows", rows), ("extra_rows", extra_rows)):
        _check(name, lists, (tokens, None), cache, torch.int32)
    _check("counts", counts, (tokens,), cache, torch.int32)
    _check("sinks", sinks, (heads,), cache, torch.float32)
    _check("out", out, (tokens, heads, VALUE_DIM), cache, queries.dtype)
    out = queries.new_empty(tokens, heads, VALUE_DIM) if out is None else out
    _require(out.is_contiguous() and out.data_ptr() % ALIGNMENT == 0, "out must be contiguous and aligned")

    layouts = tuple((one.format, one.page_rows) for one in caches)
    spec = SparseSpec(heads, VALUE_DIM, scale, layouts, sinks=_packed(sinks))
    target = replace(Target.detect(queries.device, queries.dtype), deterministic=deterministic)
    keys = Keys(
        cache, _packed(rows), _packed(counts), extra_cache=extra_cache, extra_index=_packed(extra_rows)
    )
    return out, _first(SPARSE_MLA, spec, target)(_packed(queries), keys, out)


def _first(operation: Operation[Spec, K], spec: Spec, target: Target) -> K:
    fitting = (kernel for kernel in operation.kernels if not kernel.refusal(spec, target))
    return next(fitting, operation.reference)(spec, target)


def _named(format: str) -> CacheFormat:
    _require(
        format in FORMATS, f"there is no cache format named {format!r}: choose from {', '.join(FORMATS)}"
    )
    return FORMATS[format]


def _packed(x: Tensor | None) -> Any:
    if x is None or (x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _check(
    name: str,
    x: Tensor | None,
    shape: tuple[int | None, ...],
    cache: LatentCache,
    dtype: torch.dtype | None = None,
) -> None:
    """None in `shape` stands for any size."""
    if x is None:
        return
    fits = x.dim() == len(shape) and all(
        want in (None, size) for want, size in zip(shape, x.shape, strict=True)
    )
    wanted = ", ".join("n" if size is None else str(size) for size in shape)
    _require(fits, f"{name} must have the shape [{wanted}], not {list(x.shape)}")
    _require(dtype in (None, x.dtype), f"{name} must be {dtype}, not {x.dtype}")
    _require(x.device == cache.pages.device, f"{name} must be on the cache's device")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
