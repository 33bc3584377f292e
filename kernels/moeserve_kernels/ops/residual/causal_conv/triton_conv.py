# mypy: allow-untyped-defs
"""A dilated depthwise convolution, fused with SiLU and the residual sum. Its rows' bytes bound it."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.formats.runs import Runs
from moeserve_kernels.ops.residual.causal_conv.reference import CausalConv, CausalConvSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

BLOCK = 2048
BY_TOKEN = ["slots", "positions", "neighbours"]


class TritonCausalConv(TritonKernel[CausalConvSpec], CausalConv):
    def __call__(self, total: Tensor, skip: Tensor, x: Tensor, rings: Tensor, runs: Runs) -> None:
        (taps, channels), shared = (
            self.spec.weight.shape,
            (x, rings, rings.stride(0), runs.slots, runs.positions),
        )
        grid, sizes = (len(x), triton.cdiv(channels, BLOCK)), (channels, rings.shape[1], BLOCK)
        launch(
            _convolve, grid, self.target, *shared, runs.before, self.spec.weight, skip, total, *sizes, taps,
            self.spec.dilation,
        )  # fmt: skip
        # Only now may the rings' old rows go.
        launch(_keep, grid, self.target, *shared, runs.after, *sizes)


@triton.jit(do_not_specialize=BY_TOKEN)
def _convolve(
    x, rings, ring_stride, slots, positions, neighbours, weight, skip, total, CHANNELS: tl.constexpr,
    RING: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, own = columns < CHANNELS, token * CHANNELS + columns
    pdl_wait(PDL)
    slot, position, before = tl.load(slots + token), tl.load(positions + token), tl.load(neighbours + token)
    ring, sums = rings + slot.to(tl.int64) * ring_stride + columns, tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        back = tap * DILATION
        present = inside & ((tap == 0) | ((slot != 0) & (position >= back)))
        fresh = tl.load(x + own - back * CHANNELS, present & (before >= back), 0.0)
        saved = tl.load(
            ring + tl.maximum(position - back, 0) % RING * CHANNELS, present & (before < back), 0.0
        )
        gains = tl.load(weight + (TAPS - 1 - tap) * CHANNELS + columns, inside, 0.0)
        sums += (fresh.to(tl.float32) + saved.to(tl.float32)) * gains
    added = sums * tl.sigmoid(sums) + tl.load(skip + own, inside, 0.0).to(tl.float32)
    tl.store(total + own, (added + tl.load(total + own, inside, 0.0).to(tl.float32)).to(tl.bfloat16), inside)


@triton.jit(do_not_specialize=BY_TOKEN)
def _keep(
    x, rings, ring_stride, slots, positions, neighbours, CHANNELS: tl.constexpr, RING: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot != 0) & (tl.load(neighbours + token) < RING):
        row = rings + slot * ring_stride + tl.load(positions + token) % RING * CHANNELS
        tl.store(
            row + columns, tl.load(x + token * CHANNELS + columns, columns < CHANNELS), columns < CHANNELS
        )
