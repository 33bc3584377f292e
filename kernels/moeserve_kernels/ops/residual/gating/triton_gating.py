# mypy: allow-untyped-defs
"""A sigmoid gate in Triton: one block for each row."""

import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.residual.gating.reference import Gating, GatingSpec
from moeserve_kernels.runtime.triton_common import pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch


class TritonGating(TritonKernel[GatingSpec], Gating):
    def __call__(self, x: Tensor, gates: Tensor) -> Activations:
        tokens, channels = x.shape
        output = ActivationBuffer((tokens, channels), x.device, self.output_format, keep_plain=False)
        block = max(triton.next_power_of_2(channels), 256)
        launch(
            _gate, (tokens,), self.target, x, gates, gates.stride(0), self.spec.weight, output.tensors,
            channels, block, **output.constants, num_warps=min(max(block // 512, 1), 16),
        )  # fmt: skip
        return output.rows


@triton.jit
def _gate(
    x, gates, stride, weight, output, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    inside = columns < CHANNELS
    pdl_wait(PDL)
    values = tl.load(x + row * CHANNELS + columns, inside, 0.0).to(tl.float32)
    logits = tl.load(gates + row * stride + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        logits = tl.sum(logits * tl.load(weight + columns, inside, 0.0), axis=1, keep_dims=True)
    rows = row + tl.arange(0, 1)
    store_rows(values * tl.sigmoid(logits), output, rows, rows >= 0, 0, CHANNELS, GROUP, POWER_OF_TWO)
