"""Unquantised dense layers on Hopper: gemv_bf16.cu for few tokens, and cuBLAS or Triton for the rest."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.weights import DenseWeight, Weight
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.ops.gemm.reference import LinearSpec, MlpSpec
from moeserve_kernels.ops.gemm.triton_linear import TritonMlp
from moeserve_kernels.runtime.cuda.launch import CudaKernel, hopper_refusal

BLOCK_K = 64
MOST_TOKENS = 32
# By octets of tokens. Every 16 rows of weights read the inputs again, so more tokens need fewer weights.
LARGEST_BYTES = {1: 32e6, 2: 16e6, 4: 11e6}


@dataclass(frozen=True)
class Bf16Tile:
    octets: int  # of tokens
    slices: int  # of 16 outputs, for each warp
    row_warps: int
    k_warps: int
    splits: int  # CTAs of a cluster that split K further
    in_flight: int  # K steps of weights that a warp loads ahead

    @property
    def block_n(self) -> int:
        return 16 * self.slices * self.row_warps

    def constants(self, gated: bool) -> dict[str, int]:
        """For gemv_bf16.cuh."""
        sums = (1 + gated) * 8 * self.octets * (self.block_n + 4)
        return {
            "GATED": gated,
            "OCTETS": self.octets,
            "SLICES": self.slices,
            "K_WARPS": self.k_warps,
            "SPLITS": self.splits,
            "IN_FLIGHT": self.in_flight,
            "THREADS": 32 * self.row_warps * self.k_warps,
            "SHARED_BYTES": 4 * sums * (self.k_warps + self.splits),
        }


def aligned(x: Tensor) -> Tensor:
    """Rows that can be read in 16-byte vectors."""
    fits = x.data_ptr() % 16 == 0 and x.stride(0) * x.itemsize % 16 == 0 and x.stride(1) == 1
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def bf16_refusal(weight: Weight, target: Target) -> str | None:
    if not isinstance(weight, DenseWeight):
        return "needs unquantised weights"
    if weight.shape[-1] % BLOCK_K:
        return f"needs inputs in multiples of {BLOCK_K}"
    return "orders its sums by the batch's size" if target.deterministic else hopper_refusal(target)


def choose_tile(outputs: int, inputs: int, sides: int, tokens: int, target: Target) -> Bf16Tile | None:
    """None where a GEMM is faster."""
    octets, steps, ctas = -(-tokens // 8), inputs // BLOCK_K, -(-outputs // 16)
    if 2 * sides * outputs * inputs > LARGEST_BYTES.get(octets, 0) or (octets == 4 and steps < 16):
        return None
    k_warps = min(steps, 16 if ctas <= target.num_sms // 2 and steps >= 64 and sides == 1 else 8)
    # A cluster lies within one group of SMs, so larger ones leave some of each group unused.
    splits = max(min(target.num_sms // ctas, steps // k_warps, 5), 1)
    return Bf16Tile(octets, 1, 1, k_warps, splits, min(-(-steps // (k_warps * splits)), 2))


class Bf16Gemv:
    """x @ weight.T, or with `up` the SwiGLU of two. It shares the weights with the GEMM that backs it."""

    def __init__(
        self, weight: Tensor, target: Target, up: Tensor | None = None, limit: float | None = None,
        output_dtype: torch.dtype = torch.bfloat16,
    ) -> None:  # fmt: skip
        self._weights, self._target, self._output_dtype = (weight, up), target, output_dtype
        self._outputs, self._inputs = weight.shape
        self._sides = 1 if up is None else 2
        self._constants = (
            ("N", self._outputs),
            ("K", self._inputs),
            ("LIMIT", float(limit or 0)),
            ("FLOAT_OUTPUT", output_dtype == torch.float32),
        )

    def tile(self, tokens: int) -> Bf16Tile | None:
        return choose_tile(self._outputs, self._inputs, self._sides, bucket(tokens), self._target)

    def __call__(self, x: Tensor, tile: Bf16Tile) -> Tensor:
        x = aligned(x)
        output = torch.empty(len(x), self._outputs, dtype=self._output_dtype, device=x.device)
        grid = -(-self._outputs // tile.block_n) * tile.splits, min(len(x), 1)
        _kernel(self._constants, self._sides, tile)(grid, x, 2 * x.stride(0), len(x), *self._weights, output)
        return output


@cache
def _kernel(constants: tuple[tuple[str, float], ...], sides: int, tile: Bf16Tile) -> CudaKernel:
    return CudaKernel("ops/gemm/gemv_bf16.cu", **dict(constants), **tile.constants(gated=sides == 2))


class HopperBf16Linear(CublasLinear):
    name = "hopper-bf16"
    largest_probe = 2 * MOST_TOKENS

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.gemv = Bf16Gemv(self.weight, target, output_dtype=self.output_dtype)

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        return bf16_refusal(spec.weight, target)

    def __call__(self, rows: Activations) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        return self.gemv(x, tile) if (tile := self.gemv.tile(len(x))) else super().__call__(x)


class HopperBf16Mlp(TritonMlp):
    name = "hopper-bf16"

    def __init__(self, spec: MlpSpec, target: Target) -> None:
        gate, up, down = (_values(weight, target) for weight in (spec.gate, spec.up, spec.down))
        super().__init__(MlpSpec(DenseWeight(gate), DenseWeight(up), DenseWeight(down), spec.limit), target)
        self.gemvs = Bf16Gemv(gate, target, up, spec.limit), Bf16Gemv(down, target)

    @classmethod
    def refusal(cls, spec: MlpSpec, target: Target) -> str | None:
        reasons = (bf16_refusal(weight, target) for weight in (spec.gate, spec.up, spec.down))
        return next(filter(None, reasons), None)

    def __call__(self, rows: Activations) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        for gemv, gemm in zip(self.gemvs, (self.gate_up, self.down), strict=True):
            x = gemv(x, tile) if (tile := gemv.tile(len(x))) else plain(gemm(x))
        return x


def _values(weight: Weight, target: Target) -> Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.values.to(target.dtype).contiguous()
