"""Lays weights out for the Triton gemm, and launches it."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Activations, Fp8Format, plain
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight
from moeserve_kernels.ops.gemm import triton_gemm as kernel
from moeserve_kernels.ops.gemm.base import (
    ExpertGroups,
    Gemm,
    GemmGroupedLinear,
    GemmLinear,
    GemmLoad,
    GemmMlp,
    load_of,
)
from moeserve_kernels.ops.gemm.reference import fp4_input_scale
from moeserve_kernels.ops.gemm.triton_fp4_inputs import quantize_fp4
from moeserve_kernels.ops.gemm.triton_tiles import GemmShape, Tile, candidate_tiles, choose_tile
from moeserve_kernels.runtime.triton_launch import launch, triton_refusal

FP4_DEPTH = 128
Tensors = tuple[Tensor, Tensor, Tensor]  # values, scales, row scales; the values stand in for what is absent


class TritonGemm(Gemm[Tile]):
    """FP4 weights are widened in registers."""

    name = "triton"
    group_multiple = 16

    def __init__(
        self,
        weight: Weight,
        target: Target,
        up: Weight | None = None,
        limit: float | None = None,
        input_groups: int = 1,
    ) -> None:
        super().__init__(weight, target, up, limit, input_groups)
        self._weight, self._up = self._lay_out(weight), self._lay_out(up) if up else None
        self._strides = tuple(tensor.numel() // self.experts for tensor in self._weight)
        self._gain = kernel.FP4_ROW_GAIN
        match weight:
            case DenseWeight():
                self._kind, self._block, block_k, size = kernel.DENSE.value, (1, 1), 64, 2.0
            case Fp8Weight():
                self._kind, self._block, block_k, size = (
                    kernel.FP8.value,
                    weight.block,
                    weight.input_format.group,
                    1,
                )
            case Fp4Weight():
                self._kind, self._block, block_k, size = kernel.FP4.value, (1, weight.group), FP4_DEPTH, 0.6
        input_bytes = 1 if self.input_format else 2
        self.shape = GemmShape(self.outputs, block_k, size * (1 + self.gated), input_bytes, self.gated)

    @classmethod
    def refusal(cls, weight: Weight, target: Target) -> str | None:
        if isinstance(weight, Fp8Weight) and weight.block[1] < weight.shape[-1]:
            block_k = weight.block[1]
            if block_k not in (32, 64) and block_k % 128:
                return f"cannot step through scale blocks {block_k} wide"
        return triton_refusal(target)

    def __call__(
        self, rows: Activations, groups: ExpertGroups | None = None, feeds: Fp8Format | None = None
    ) -> Activations:
        x, x_scales = self._inputs(rows)
        tile = self.tile(load_of(len(x), groups))
        output = self._buffer(len(x), groups, feeds if feeds and tile.block_n >= feeds.group else None)
        self._launch(x, x_scales, groups, tile, output.tensors, output.constants)
        return output.rows

    def default_tile(self, load: GemmLoad) -> Tile:
        tile = choose_tile(self.shape, load.rows / self.experts, min(load.rows, self.experts), self.target)
        if self.input_groups > 1:
            return replace(tile, block_n=math.gcd(tile.block_n, self.outputs // self.input_groups))
        return tile

    def candidate_tiles(self, load: GemmLoad) -> list[Tile]:
        return candidate_tiles(self.shape, load.tokens, self.target)

    def in_float32(self, rows: Activations, splits: int = 1) -> Tensor:
        """[splits, tokens, outputs]: unrounded sums over interleaved parts of the inputs."""
        x, x_scales = self._inputs(rows)
        output = torch.empty(splits, len(x), self.outputs, device=x.device)
        constants = {"GROUP": 0, "POWER_OF_TWO": 0}
        self._launch(x, x_scales, None, self.tile(load_of(len(x), None)), (output,), constants, splits)
        return output

    def _lay_out(self, weight: Weight) -> Tensors:
        match weight:
            case DenseWeight():
                values = weight.values.to(self.target.dtype).contiguous()
                return values, values, values
            case Fp8Weight():
                scales = weight.scales.contiguous()
                return weight.values.contiguous(), scales, scales
            case Fp4Weight():
                return _split_nibbles(weight)

    def _inputs(self, rows: Activations) -> tuple[Tensor, Tensor | None]:
        rows = to_format(rows, self.input_format, self.target)
        return (rows.values, rows.scales.contiguous()) if isinstance(rows, Fp8Activations) else (rows, None)

    def _launch(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        groups: ExpertGroups | None,
        tile: Tile,
        output: tuple[Tensor, ...],
        constants: dict[str, int],
        splits: int = 1,
    ) -> None:
        tokens, rows = (len(groups.experts), groups.experts.numel()) if groups else (len(x), len(x))
        # Each expert may end in a partial tile.
        row_tiles = (
            min(rows, rows // tile.block_m + self.experts) if groups else triton.cdiv(rows, tile.block_m)
        )
        launch(
            kernel.gemm, (row_tiles * triton.cdiv(self.outputs, tile.block_n), splits), self.target,
            x, x_scales, x.stride(0), tokens, rows // max(len(x), 1),
            groups and (groups.counts, groups.members), self._weight, self._up, output, self._gain,
            self.limit, self.outputs, self.inputs, self.experts, self._kind, self._block, self._strides,
            tile.block_m, tile.block_n, self.shape.block_k, tile.stages,
            WEIGHTS_FIRST=tile.weights_first or self._kind == kernel.FP4.value, SPLITS=splits,
            INPUT_GROUPS=self.input_groups, **constants,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _split_nibbles(weight: Fp4Weight) -> Tensors:
    """Pad the inputs to whole steps, and put each step's first half in the low nibbles."""
    missing = -weight.shape[-1] % FP4_DEPTH
    first, second = pad(weight.packed, (0, missing // 2)).unflatten(-1, (-1, 2, FP4_DEPTH // 4)).unbind(-2)
    packed = torch.stack((first & 15 | second << 4, first >> 4 | second & 240), dim=-1).flatten(-3)
    scales = pad(weight.scales.view(torch.uint8), (0, missing // weight.group)).view(weight.scales.dtype)
    return packed, scales.contiguous(), weight.row_scales.contiguous()


class NativeFp4Gemm(TritonGemm):
    """Blackwell's tensor cores multiply NVFP4 weights by NVFP4 activations."""

    name = "native-fp4"

    def __init__(
        self, weight: Weight, target: Target, up: Weight | None = None, limit: float | None = None
    ) -> None:
        super().__init__(weight, target, up, limit)
        self._kind, self._gain = kernel.NATIVE_FP4.value, fp4_input_scale(weight, target) or 1.0

    @classmethod
    def refusal(cls, weight: Weight, target: Target) -> str | None:
        if fp4_input_scale(weight, target) is None:
            return "needs Blackwell and NVFP4 with calibrated activations"
        return "needs inputs in multiples of 128" if weight.shape[-1] % FP4_DEPTH else triton_refusal(target)

    def _lay_out(self, weight: Weight) -> Tensors:
        assert isinstance(weight, Fp4Weight)
        return weight.packed.contiguous(), weight.scales.contiguous(), weight.row_scales.contiguous()

    def _inputs(self, rows: Activations) -> tuple[Tensor, Tensor | None]:
        return quantize_fp4(plain(rows), self._gain, self.target)

    def default_tile(self, load: GemmLoad) -> Tile:
        """The scaled instruction takes exactly 128 rows."""
        return Tile(128, 128, 8, 3)

    def candidate_tiles(self, load: GemmLoad) -> list[Tile]:
        return [Tile(128, 128, 8, stages) for stages in (2, 3, 4)]


class TritonLinear(GemmLinear):
    name = "triton"
    gemm_class: ClassVar[type[TritonGemm]] = TritonGemm
    gemm: TritonGemm

    def __call__(self, rows: Activations) -> Tensor:
        return self.gemm.in_float32(rows)[0] if self.output_dtype == torch.float32 else super().__call__(rows)


class NativeFp4Linear(TritonLinear):
    name = "native-fp4"
    gemm_class = NativeFp4Gemm


class TritonGroupedLinear(GemmGroupedLinear):
    name = "triton"
    gemm_class = TritonGemm


class TritonMlp(GemmMlp):
    name = "triton"
    gemm_class = TritonGemm


class NativeFp4Mlp(GemmMlp):
    name = "native-fp4"
    gemm_class = NativeFp4Gemm
