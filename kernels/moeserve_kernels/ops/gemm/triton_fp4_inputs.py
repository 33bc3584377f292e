# mypy: allow-untyped-defs
"""Quantises [tokens, K] activations to NVFP4, for Blackwell's tensor cores. Bound by their bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import FP8
from moeserve_kernels.runtime.triton_common import FP8_MAX, pdl_wait
from moeserve_kernels.runtime.triton_launch import launch

GROUPS = 16


@triton.jit
def _nearest_code(x):
    """E2M1, with ties going to the even code."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return code + (size > 2.5) + (size >= 3.5) + (size > 5.0) + 8 * (x < 0)


@triton.jit
def _quantize(
    x, stride, packed, scales, input_scale, K: tl.constexpr, GROUPS: tl.constexpr, PDL: tl.constexpr
):
    pdl_wait(PDL)
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inside = groups < K // 16
    values = tl.load(x + row * stride + groups[:, None] * 16 + tl.arange(0, 16), inside[:, None], 0.0)
    values = values.to(tl.float32) / input_scale
    scale = tl.minimum(tl.max(tl.abs(values), axis=1) / 6, FP8_MAX).to(tl.float8e4nv)
    tl.store(scales + row * (K // 16) + groups, scale, inside)
    low, high = (
        _nearest_code(values / tl.maximum(scale.to(tl.float32), 1e-30)[:, None]).reshape(GROUPS, 8, 2).split()
    )
    tl.store(
        packed + row * (K // 2) + groups[:, None] * 8 + tl.arange(0, 8), low | high << 4, inside[:, None]
    )


def quantize_fp4(x: Tensor, input_scale: float, target: Target) -> tuple[Tensor, Tensor]:
    """Packed codes and E4M3 scales, laid out as an `Fp4Weight`'s are."""
    tokens, channels = x.shape
    packed = torch.empty(tokens, channels // 2, dtype=torch.uint8, device=x.device)
    scales = torch.empty(tokens, channels // 16, dtype=FP8, device=x.device)
    grid = tokens, triton.cdiv(channels, 16 * GROUPS)
    launch(
        _quantize, grid, target, x, x.stride(0), packed, scales, input_scale, channels, GROUPS, num_warps=1
    )
    return packed, scales
