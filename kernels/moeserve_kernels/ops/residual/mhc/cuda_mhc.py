"""Launches an mHC boundary's three CUDA kernels, of which a sublayer waits only for those that it must."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import ActivationBuffer, Activations
from moeserve_kernels.ops.residual.mhc.reference import Mhc, MhcSpec, bfloat16_halves
from moeserve_kernels.runtime.cuda.launch import cuda_refusal, shared_kernel

# Up to here blocks are narrow, so that more SMs share the work.
FEW_TOKENS = 64
TOKEN_GROUP = 8
RESIDENT_THREADS = 256  # that an SM's registers hold
MOST_SPLITS = 4  # of a token's channels, among the blocks of one of Hopper's clusters
MIXED_AT_ONCE = 4  # tokens of a block


class CudaMhc(Mhc):
    name = "cuda"

    def __init__(self, spec: MhcSpec, target: Target) -> None:
        self.target, self.channels, self.lagging = target, spec.channels, spec.lagging
        format = spec.norm.output_format if target.quantize_activations else None
        self.output_format = format if format and format.group == 128 else None
        # In the order of the tensor cores' fragments, for each 32 channels.
        halves = bfloat16_halves(spec.weight).view(2, 3, 8, 4, -1, 4, 2, 2, 2)
        self._weights = halves.permute(4, 3, 6, 1, 2, 5, 7, 0, 8).contiguous()
        self._scale, self._bias, self._gains = spec.scale.clone(), spec.bias.clone(), spec.norm.weight.clone()
        self._splits = math.gcd(spec.channels // 256, MOST_SPLITS) if target.runs_hopper_kernels else 1
        self._kernel = partial(shared_kernel, CHANNELS=spec.channels, CAPABILITY=target.capability)
        constants = {"NORM_EPS": float(spec.norm.eps), "EPS": float(spec.eps)}
        self._read = {
            splits: self._kernel(
                "ops/residual/mhc/mhc_read.cu", **constants, LAGGING=spec.lagging, SPLITS=splits,
                POWER_OF_TWO=bool(format and format.power_of_two), THREADS=spec.channels // 8 // splits,
                SHARED_BYTES=128,
            )
            for splits in (1, self._splits)
        }  # fmt: skip
        self._balance = self._kernel(
            "ops/residual/mhc/mhc_mix.cu", **constants, ROUNDS=spec.rounds, THREADS=32 * MIXED_AT_ONCE,
            SHARED_BYTES=0,
        )  # fmt: skip

    @classmethod
    def refusal(cls, spec: MhcSpec, target: Target) -> str | None:
        if spec.streams != 4 or spec.channels % 256 or spec.channels >= 8192:
            return "needs 4 streams of a multiple of 256 channels, under 8,192"
        return cuda_refusal(target)

    def __call__(self, streams: Tensor, output: Tensor | None, earlier: Tensor) -> tuple[Activations, Tensor]:
        normed, make_mix = self.read(streams, output, earlier)
        return normed, make_mix()

    def read(
        self, streams: Tensor, output: Tensor | None, earlier: Tensor
    ) -> tuple[Activations, Callable[[], Tensor]]:
        output = None if output is None else output.contiguous()
        parts = None if self.lagging else self._project(streams, output, earlier)
        normed = ActivationBuffer((len(streams), self.channels), streams.device, self.output_format)
        splits = self._splits if len(streams) <= FEW_TOKENS else 1  # either sums in the same order
        self._read[splits](
            (len(streams) * splits, 1), streams, output, earlier, parts,
            0 if parts is None else parts.shape[1], self._scale, self._bias, self._gains, normed.plain,
            normed.values, normed.scales,
        )  # fmt: skip
        return normed.rows, partial(self._make_mix, streams, parts)

    def add(self, streams: Tensor, output: Tensor, mix: Tensor) -> None:
        (self.read if self.lagging else self._project)(streams, output.contiguous(), mix)

    def _make_mix(self, streams: Tensor, parts: Tensor | None) -> Tensor:
        parts = self._project(streams, None, None) if parts is None else parts
        tokens, count, _ = parts.shape
        mix = parts.new_empty(tokens, 6, 4)
        self._balance((-(-tokens // MIXED_AT_ONCE), 1), parts, count, self._scale, self._bias, mix, tokens)
        return mix

    def _project(self, streams: Tensor, output: Tensor | None, mix: Tensor | None) -> Tensor:
        tokens = len(streams)
        threads = 64 if tokens <= FEW_TOKENS or self.target.deterministic else 256
        splits = self.channels // threads
        parts = streams.new_empty(tokens, splits, 32, dtype=torch.float32)
        resident = max(self.target.num_sms * RESIDENT_THREADS // self.channels, 1)
        project = self._kernel(
            "ops/residual/mhc/mhc_project.cu", ADDS=not self.lagging, THREADS=threads,
            SHARED_BYTES=72 * threads,
        )  # fmt: skip
        grid = splits, min(-(-tokens // TOKEN_GROUP), resident)
        project(grid, streams, output, mix, self._weights, parts, tokens)
        return parts
