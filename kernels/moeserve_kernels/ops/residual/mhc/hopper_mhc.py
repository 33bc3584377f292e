"""Launches an mHC boundary's two CUDA kernels."""

from functools import cache

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec, bfloat16_halves
from moeserve_kernels.runtime.cuda.launch import CudaKernel, hopper_refusal

# Up to here blocks are narrow, so that more SMs fetch the weights.
FEW_TOKENS = 64
TOKEN_GROUP = 8
RESIDENT_THREADS = 256  # that an SM's registers hold

_kernel = cache(CudaKernel)


class HopperMhc(Mhc):
    name = "hopper"

    def __init__(self, spec: MhcSpec, target: Target) -> None:
        self.target, self.channels, self.lagging = target, spec.channels, spec.lagging
        format = spec.norm.output_format if target.quantize_activations else None
        self.output_format = format if format and format.group == 128 else None
        # In the order of the tensor cores' fragments, for each 32 channels.
        halves = bfloat16_halves(spec.weight).view(2, 3, 8, 4, -1, 4, 2, 2, 2)
        self._weights = halves.permute(4, 3, 6, 1, 2, 5, 7, 0, 8).contiguous()
        self._constants = spec.scale.contiguous(), spec.bias.contiguous(), spec.norm.weight.clone()
        threads = spec.channels // 8 + 32
        self._finish = _kernel(
            "ops/residual/mhc/mhc_finish.cu", CHANNELS=spec.channels, LAGGING=spec.lagging,
            ROUNDS=spec.rounds, NORM_EPS=float(spec.norm.eps), EPS=float(spec.eps), THREADS=threads,
            SHARED_BYTES=4 * (threads + 32), POWER_OF_TWO=bool(format and format.power_of_two),
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: MhcSpec, target: Target) -> str | None:
        if spec.streams != 4 or spec.channels % 256 or spec.channels >= 8192:
            return "needs 4 streams of a multiple of 256 channels, under 8,192"
        return hopper_refusal(target)

    def __call__(self, streams: Tensor, output: Tensor | None, earlier: Tensor) -> tuple[Activations, Tensor]:
        (parts, merged), mix = self._update(streams, output, earlier), torch.empty_like(earlier)
        normed = ActivationBuffer((len(streams), self.channels), streams.device, self.output_format)
        self._finish(
            (len(streams), 1), parts, parts.shape[1], *self._constants, streams, merged, mix, normed.plain,
            normed.values, normed.scales,
        )  # fmt: skip
        return normed.rows, mix

    def add(self, streams: Tensor, output: Tensor, mix: Tensor) -> None:
        self._update(streams, output, mix)

    def _update(self, streams: Tensor, output: Tensor | None, mix: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens = len(streams)
        threads = 64 if tokens <= FEW_TOKENS or self.target.deterministic else 256
        splits = self.channels // threads
        parts = mix.new_empty(tokens, splits, 32)
        merged = streams.new_empty(tokens, self.channels) if self.lagging else None
        resident = max(self.target.num_sms * RESIDENT_THREADS // self.channels, 1)
        update = _kernel(
            "ops/residual/mhc/mhc_update.cu", CHANNELS=self.channels, LAGGING=self.lagging, THREADS=threads,
            SHARED_BYTES=72 * threads,
        )  # fmt: skip
        grid = splits, min(-(-tokens // TOKEN_GROUP), resident)
        added = None if output is None else output.contiguous()
        update(grid, streams, added, mix, self._weights, parts, merged, tokens)
        return parts, merged
