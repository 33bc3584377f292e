# mypy: allow-untyped-defs
"""A shared expert's gate: one CTA for each row of [tokens, hidden_size]. Bound by the rows' bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moeserve_kernels.ops.moe.shared_gate.reference import SharedGate, SharedGateSpec
from moeserve_kernels.runtime.triton_common import pdl_wait
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch


@triton.jit
def _gate(output, x, x_stride, weight, gated, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    weights = tl.load(weight + columns, inside, 0.0)
    pdl_wait(PDL)
    values = tl.load(output + row * CHANNELS + columns, inside, 0.0).to(tl.float32)
    logit = tl.sum(tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32) * weights)
    tl.store(gated + row * CHANNELS + columns, values * tl.sigmoid(logit), inside)


class TritonSharedGate(TritonKernel[SharedGateSpec], SharedGate):
    def __call__(self, output: Tensor, x: Tensor) -> Tensor:
        (tokens, channels), gated = output.shape, torch.empty_like(output)
        block = triton.next_power_of_2(channels)
        warps = min(max(block // 512, 1), 16)
        launch(
            _gate,
            (tokens,),
            self.target,
            output,
            x,
            x.stride(0),
            self.weight,
            gated,
            channels,
            block,
            num_warps=warps,
        )
        return gated
