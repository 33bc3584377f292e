# mypy: allow-untyped-defs
"""RMSNorm in Triton: one block for each row."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.residual.norm.reference import Norm, NormSpec
from moeserve_kernels.runtime.triton_common import pdl_trigger, pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch


@triton.jit
def _norm(
    x, stride, residual, weight, output, eps, scale, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_trigger(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = columns < CHANNELS
    gain = tl.load(weight + columns, inside, 0.0)
    pdl_wait(PDL)
    hidden = tl.load(x + row * stride + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        stream = residual + row * CHANNELS + columns
        total = (hidden * scale + tl.load(stream, inside, 0.0).to(tl.float32)).to(tl.bfloat16)
        tl.store(stream, total, inside)
        hidden = total.to(tl.float32)
    normed = hidden * tl.rsqrt(tl.sum(hidden * hidden) / CHANNELS + eps) * gain
    rows = row + tl.arange(0, 1)
    store_rows(normed, output, rows, rows >= 0, 0, CHANNELS, GROUP, POWER_OF_TWO)


class TritonNorm(TritonKernel[NormSpec], Norm):
    def __call__(self, x: Tensor) -> Activations:
        return self._launch(x, None, 1.0)

    def after_adding(self, update: Tensor, residual: Tensor, scale: float = 1.0) -> Activations:
        return self._launch(update, residual, scale)

    def _launch(self, x: Tensor, residual: Tensor | None, scale: float) -> Activations:
        tokens, channels = x.shape
        output = ActivationBuffer((tokens, channels), x.device, self.output_format)
        # Every thread gets channels of its own: two that shared one would race on the residual.
        block = max(triton.next_power_of_2(channels), 256)
        launch(
            _norm, (tokens,), self.target,
            x, x.stride(0), residual, self.spec.weight, output.tensors, self.spec.eps, float(scale),
            channels, block, **output.constants, num_warps=min(max(block // 512, 1), 16),
        )  # fmt: skip
        return output.rows
