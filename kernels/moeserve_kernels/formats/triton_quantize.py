# mypy: allow-untyped-defs
"""Quantises [tokens, channels] rows to FP8 where no earlier kernel fused that. Bound by their bytes."""

import triton
import triton.language as tl

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import (
    ActivationBuffer,
    Activations,
    Fp8Activations,
    Fp8Format,
    plain,
)
from moeserve_kernels.runtime.triton_common import pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import launch

TOKENS, WIDTH = 8, 128


@triton.jit(do_not_specialize=["tokens"])
def _quantize(
    x, stride, tokens, output, CHANNELS: tl.constexpr, GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    first = tl.program_id(1) * WIDTH
    columns = first + tl.arange(0, WIDTH)[None, :]
    live = rows < tokens
    tile = tl.load(
        x + rows.to(tl.int64)[:, None] * stride + columns, live[:, None] & (columns < CHANNELS), 0.0
    )
    store_rows(tile.to(tl.float32), output, rows, live, first, CHANNELS, GROUP, POWER_OF_TWO)


def to_format(rows: Activations, format: Fp8Format | None, target: Target) -> Activations:
    """`in_format`, in one launch at most."""
    if isinstance(rows, Fp8Activations) and rows.format == format:
        return rows
    x = plain(rows).to(target.dtype)
    if format is None:
        return x
    tokens, channels = x.shape
    output = ActivationBuffer((tokens, channels), x.device, format, keep_plain=False)
    launch(
        _quantize, (triton.cdiv(tokens, TOKENS), triton.cdiv(channels, WIDTH)), target,
        x, x.stride(0), tokens, output.tensors, channels, **output.constants, TOKENS=TOKENS, WIDTH=WIDTH,
        num_warps=2,
    )  # fmt: skip
    output.plain = x
    return output.rows
