# mypy: allow-untyped-defs
"""Gated hyper-connections in Triton: one pass adds and normalises, one gates and sums. Bytes bound both."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import silu

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.formats.weights import DenseWeight
from moeserve_kernels.ops.gemm import LinearSpec
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.ops.gemm.triton_linear import TritonLinear
from moeserve_kernels.ops.residual.gated_hc.reference import GatedHc, GatedHcSpec, GatedUpdate
from moeserve_kernels.runtime.triton_common import pdl_trigger, pdl_wait, store_rows
from moeserve_kernels.runtime.triton_launch import TritonKernel, launch

MERGED_COLUMNS = 512


class TritonGatedHc(TritonKernel[GatedHcSpec], GatedHc):
    def __init__(self, spec: GatedHcSpec, target: Target) -> None:
        super().__init__(spec, target)
        # cuBLAS sums in an order that depends on the number of tokens.
        self._up = (TritonLinear if target.deterministic else CublasLinear)(
            LinearSpec(DenseWeight(spec.up)), target
        )

    def normalize(self, streams: Tensor, update: GatedUpdate | None = None) -> Tensor:
        tokens, count, channels = streams.shape
        normed = streams.new_empty(tokens, count * channels)
        added = (*update, update.logits.stride(0)) if update else (None, None, 0)
        # Every thread gets channels of its own: two that shared one would race on the stream.
        block = max(triton.next_power_of_2(channels), 256)
        launch(
            _normalize, (tokens * count,), self.target, streams, *added, self.spec.weight, self.spec.eps,
            normed, count, channels, block, num_warps=min(max(block // 512, 1), 16),
        )  # fmt: skip
        return normed

    def merge(self, normed: Tensor, low: Tensor) -> Activations:
        (count, channels), logits = self.spec.weight.shape, self._up(silu(low[:, : self.spec.rank]))
        output = ActivationBuffer((len(normed), channels), normed.device, self.output_format)
        launch(
            _merge, (len(normed), triton.cdiv(channels, MERGED_COLUMNS)), self.target, normed, logits,
            logits.stride(0), output.tensors, count, channels, MERGED_COLUMNS, **output.constants,
            num_warps=2,
        )  # fmt: skip
        return output.rows


@triton.jit(do_not_specialize=["logits", "logit_stride"])
def _normalize(
    streams, values, logits, logit_stride, weight, eps, normed, STREAMS: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_trigger(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token, stream, inside = row // STREAMS, row % STREAMS, columns < CHANNELS
    gain = tl.load(weight + stream * CHANNELS + columns, inside, 0.0)
    pdl_wait(PDL)
    x = tl.load(streams + row * CHANNELS + columns, inside, 0.0)
    if values is not None:
        share = 2 * tl.sigmoid(tl.load(logits + token * logit_stride + stream).to(tl.float32))
        update = tl.load(values + token * CHANNELS + columns, inside, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + share * update).to(tl.bfloat16)
        tl.store(streams + row * CHANNELS + columns, x, inside)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / CHANNELS + eps) * gain
    tl.store(normed + row * CHANNELS + columns, x.to(tl.bfloat16), inside)


@triton.jit
def _merge(
    normed, logits, logit_stride, output, STREAMS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    GROUP: tl.constexpr, POWER_OF_TWO: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    columns, total = first + tl.arange(0, BLOCK)[None, :], tl.zeros((1, BLOCK), tl.float32)
    pdl_wait(PDL)
    for stream in tl.static_range(STREAMS):
        x = tl.load(normed + (token * STREAMS + stream) * CHANNELS + columns, columns < CHANNELS, 0.0)
        gates = tl.load(logits + token * logit_stride + stream * CHANNELS + columns, columns < CHANNELS, 0.0)
        total += x.to(tl.float32) * tl.sigmoid(gates.to(tl.float32))
    rows = token + tl.arange(0, 1)
    store_rows(total, output, rows, rows >= 0, first, CHANNELS, GROUP, POWER_OF_TWO)
