"""Unquantised dense layers on Hopper: a GEMV or split-K for few tokens, and cuBLAS or Triton for the rest."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from moeserve_kernels.core.buckets import bucket
from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, plain
from moeserve_kernels.formats.packed_bf16 import PackedBf16, pack, packed_bytes
from moeserve_kernels.formats.weights import DenseWeight, Weight
from moeserve_kernels.ops.gemm.cublas import CublasLinear
from moeserve_kernels.ops.gemm.hopper_tiles import SplitKTile, lone_splits
from moeserve_kernels.ops.gemm.reference import LinearSpec, MlpSpec
from moeserve_kernels.ops.gemm.triton_linear import TritonMlp
from moeserve_kernels.runtime.cuda.launch import Argument, CudaKernel, hopper_refusal
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap

BLOCK_K = 64
MOST_TOKENS = 64
# By octets of tokens. Every 16 rows of weights read the inputs again, so more tokens need fewer weights.
LARGEST_GEMV_BYTES = {1: 12e6, 2: 8e6, 4: 8e6}
# A smaller matrix is bound by latency, so packing it gains nothing.
SMALLEST_PACKED_BYTES = 16e6
MOST_PACKED_TOKENS = 16
FEWEST_TILES = 5  # of 128 outputs; with fewer, split-K leaves most of the card idle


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

    def constants(self, gated: bool, packed: bool = False) -> dict[str, int]:
        """For gemv_bf16.cuh."""
        sums = (1 + gated) * 8 * self.octets * (self.block_n + 4)
        return {
            "GATED": gated,
            "PACKED": packed,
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


def choose_tile(
    outputs: int, inputs: int, sides: int, tokens: int, target: Target
) -> Bf16Tile | SplitKTile | None:
    """None where cuBLAS or Triton is as fast."""
    tiles, blocks = -(-outputs // 128), inputs // 128
    splittable = inputs % 128 == 0 and outputs % 4 == 0 and FEWEST_TILES <= tiles <= target.num_sms
    small = 2 * sides * outputs * inputs <= LARGEST_GEMV_BYTES.get(-(-tokens // 8), 0)
    if small and (tokens <= 16 or tiles < FEWEST_TILES):
        return _gemv_tile(outputs, inputs, sides, tokens, target)
    if tokens > MOST_TOKENS or not splittable:
        return None
    splits = max(min(lone_splits(tiles, target), blocks // 2, 8), 1)
    if splits == 1 and blocks >= 4 and sides == 1 and tokens <= 32:
        return SplitKTile(max(tokens, 16), 2, ctas_per_sm=2)
    return SplitKTile(max(tokens, 16), splits, ctas_per_sm=1)


def _gemv_tile(outputs: int, inputs: int, sides: int, tokens: int, target: Target) -> Bf16Tile:
    octets, steps, ctas = -(-tokens // 8), inputs // BLOCK_K, -(-outputs // 16)
    k_warps = min(steps, 16 if ctas <= target.num_sms // 2 and steps >= 64 and sides == 1 else 8)
    splits = max(min(target.num_sms // ctas, steps // k_warps, 5), 1)
    return Bf16Tile(octets, 1, 1, k_warps, splits, min(-(-steps // (k_warps * splits)), 2))


def packed_tile(outputs: int, tokens: int, target: Target) -> Bf16Tile:
    """Few outputs make few CTAs, so each needs more loads in flight."""
    octets = -(-tokens // 8)
    if outputs < 64 * target.num_sms:
        return Bf16Tile(octets, 1, 1, 8, 1, 4 // octets)
    return Bf16Tile(octets, 2, 1, 4, 1, 2 // octets)


class FewTokenGemm:
    """x @ weight.T, or with `up` the SwiGLU of two. It shares the weights with the GEMM that backs it."""

    def __init__(
        self, weight: Tensor, target: Target, up: Tensor | None = None, limit: float | None = None,
        output_dtype: torch.dtype = torch.bfloat16,
    ) -> None:  # fmt: skip
        self._weights, self._target, self._output_dtype = (weight, up), target, output_dtype
        self._outputs, self._inputs = weight.shape
        self._maps = TensorMap(weight), TensorMap(weight if up is None else up)
        self._sides = 1 if up is None else 2
        self.packed: PackedBf16 | None = None
        self._constants = (
            ("N", self._outputs),
            ("K", self._inputs),
            ("LIMIT", float(limit or 0)),
            ("FLOAT_OUTPUT", output_dtype == torch.float32),
        )

    def tile(self, tokens: int) -> Bf16Tile | SplitKTile | None:
        if self._reads_packed(tokens):
            return packed_tile(self._outputs, bucket(tokens), self._target)
        return choose_tile(self._outputs, self._inputs, self._sides, bucket(tokens), self._target)

    def __call__(self, x: Tensor, tile: Bf16Tile | SplitKTile) -> Tensor:
        x = aligned(x)
        output = torch.empty(len(x), self._outputs, dtype=self._output_dtype, device=x.device)
        packed = self.packed if self._reads_packed(len(x)) else None
        kernel = _kernel(self._constants, self._sides, tile, packed is not None, self._target.shared_memory)
        operands: tuple[Argument, ...]
        if isinstance(tile, SplitKTile):
            operands = *self._maps, output
        elif packed:
            operands = (
                packed.fragments,
                None,
                output,
                packed.scales,
                packed.starts,
                packed.columns,
                packed.differences,
            )
        else:
            operands = *self._weights, output, None, None, None, None
        block_n = tile.block_n if isinstance(tile, Bf16Tile) else 128
        kernel(
            (-(-self._outputs // block_n) * tile.splits, min(len(x), 1)),
            x,
            2 * x.stride(0),
            len(x),
            *operands,
        )
        return output

    def _reads_packed(self, tokens: int) -> bool:
        return self.packed is not None and tokens <= MOST_PACKED_TOKENS


@cache
def _kernel(
    constants: tuple[tuple[str, float], ...],
    sides: int,
    tile: Bf16Tile | SplitKTile,
    packed: bool,
    shared_memory: int,
) -> CudaKernel:
    if isinstance(tile, Bf16Tile):
        return CudaKernel("ops/gemm/gemv_bf16.cu", **dict(constants), **tile.constants(sides == 2, packed))
    unused = "ROUTED OWN_SORT FP4 W4A8 ROW_SCALED FP8_INPUT FP8_OUTPUT OUTPUT_POWER_OF_TWO"
    return CudaKernel(
        "ops/gemm/split_k_bf16.cu",
        **dict(constants),
        **tile.constants(sides == 2, shared_memory),
        **dict.fromkeys(unused.split(), False),
        **dict.fromkeys(("EXPERTS", "TOP_K", "INPUT_GROUPS"), 1),
        BF16=True,
        GATED=sides == 2,
    )


class HopperBf16Linear(CublasLinear):
    name = "hopper-bf16"
    largest_probe = 2 * MOST_TOKENS

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.few_tokens = FewTokenGemm(self.weight, target, output_dtype=self.output_dtype)

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        return bf16_refusal(spec.weight, target)

    @property
    def packed_bytes(self) -> int:
        """What `pack` takes, or 0 if it would gain nothing."""
        return packed_bytes(self.weight) if self.weight.nbytes >= SMALLEST_PACKED_BYTES else 0

    def pack(self) -> bool:
        """Adds a smaller copy of the weights for few tokens to read, if their values allow one."""
        self.few_tokens.packed = pack(self.weight)
        return self.few_tokens.packed is not None

    def unpack(self) -> None:
        self.few_tokens.packed = None

    def __call__(self, rows: Activations) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        return self.few_tokens(x, tile) if (tile := self.few_tokens.tile(len(x))) else super().__call__(x)


class HopperBf16Mlp(TritonMlp):
    name = "hopper-bf16"

    def __init__(self, spec: MlpSpec, target: Target) -> None:
        gate, up, down = (dense_values(weight, target) for weight in (spec.gate, spec.up, spec.down))
        super().__init__(MlpSpec(DenseWeight(gate), DenseWeight(up), DenseWeight(down), spec.limit), target)
        self.few_tokens = FewTokenGemm(gate, target, up, spec.limit), FewTokenGemm(down, target)

    @classmethod
    def refusal(cls, spec: MlpSpec, target: Target) -> str | None:
        reasons = (bf16_refusal(weight, target) for weight in (spec.gate, spec.up, spec.down))
        return next(filter(None, reasons), None)

    def __call__(self, rows: Activations) -> Tensor:
        x = plain(rows).to(self.target.dtype)
        for few, gemm in zip(self.few_tokens, (self.gate_up, self.down), strict=True):
            x = few(x, tile) if (tile := few.tile(len(x))) else plain(gemm(x))
        return x


def dense_values(weight: Weight, target: Target) -> Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.values.to(target.dtype).contiguous()
