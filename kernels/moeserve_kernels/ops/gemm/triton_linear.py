"""Lays weights out for the portable GEMM and GEMV, and launches them."""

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
from moeserve_kernels.ops.gemm.triton_gemv import gemv
from moeserve_kernels.ops.gemm.triton_tiles import (
    MOST_CTAS_PER_SM,
    GemmShape,
    Tile,
    TritonTile,
    VectorTile,
    candidate_tiles,
    choose_tile,
    vector_tile,
)
from moeserve_kernels.runtime.triton_launch import launch, triton_refusal

FP4_BLOCK_K = 128
UNQUANTIZED = {"GROUP": 0, "POWER_OF_TWO": 0}
Tensors = tuple[Tensor, Tensor, Tensor]  # values, scales, row scales; the values stand in for what is absent


class TritonGemm(Gemm[TritonTile]):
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
                self._kind, self._block, block_k, size, run = kernel.DENSE.value, (1, 1), 64, 2.0, 8
            case Fp8Weight():
                self._kind, self._block = kernel.FP8.value, weight.block
                block_k, size, run = weight.input_format.group, 1, 16
            case Fp4Weight():
                self._kind, self._block, self.input_format = kernel.FP4.value, (1, weight.group), None
                block_k, size, run = FP4_BLOCK_K, 0.6, 16
        experts, input_bytes = self.experts * (len(weight.shape) == 3), 1 if self.input_format else 2
        self.shape = GemmShape(
            self.outputs,
            self.inputs,
            experts,
            block_k,
            size * (1 + self.gated),
            input_bytes,
            self.gated,
            isinstance(weight, Fp4Weight),
            run,
        )
        # Split-K counts each tile's finished parts here, so two calls of one instance may not overlap.
        self._counters = torch.zeros(
            0 if experts else MOST_CTAS_PER_SM * target.num_sms, dtype=torch.int32, device=target.device
        )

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
        count = len(rows.values if isinstance(rows, Fp8Activations) else rows)
        tile = self.tile(load_of(count, groups))
        fuses = isinstance(tile, Tile) and feeds and tile.block_n >= feeds.group
        output = self._buffer(count, groups, feeds if fuses else None)
        self._launch(rows, groups, tile, output.tensors, output.constants)
        return output.rows

    def stored(self) -> list[Tensor]:
        return [*self._weight, *(self._up or ())]

    def default_tile(self, load: GemmLoad) -> TritonTile:
        tile = vector_tile(self.shape, load, self.target) or self._matrix_tile(load)
        if self.input_groups > 1:
            return replace(tile, block_n=math.gcd(tile.block_n, self.outputs // self.input_groups))
        return tile

    def _matrix_tile(self, load: GemmLoad) -> Tile:
        tile = choose_tile(self.shape, load, self.target)
        narrowed = self.outputs // self.input_groups % tile.block_n and self.input_groups > 1
        return replace(tile, splits=1) if narrowed else tile

    def candidate_tiles(self, load: GemmLoad) -> list[TritonTile]:
        return [*candidate_tiles(self.shape, load.tokens, self.target)]

    def needs_members(self, groups: ExpertGroups) -> bool:
        return isinstance(self.tile(load_of(0, groups)), Tile)

    def in_float32(self, rows: Activations) -> Tensor:
        count = len(rows.values if isinstance(rows, Fp8Activations) else rows)
        output = torch.empty(count, self.outputs, device=self.target.device)
        self._launch(rows, None, self.tile(load_of(count, None)), (output,), UNQUANTIZED)
        return output

    def partial_sums(self, x: Tensor, splits: int) -> Tensor:
        """[splits, tokens, outputs] in float32, over interleaved parts of K, for the caller to add."""
        output = torch.empty(splits, len(x), self.outputs, device=x.device)
        tile = replace(self._matrix_tile(load_of(len(x), None)), splits=splits)
        self._launch_gemm(x, None, tile, (output,), UNQUANTIZED, reduces=False)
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
        rows: Activations,
        groups: ExpertGroups | None,
        tile: TritonTile,
        output: tuple[Tensor, ...],
        constants: dict[str, int],
    ) -> None:
        if isinstance(tile, Tile):
            self._launch_gemm(rows, groups, tile, output, constants, reduces=tile.splits > 1)
        else:
            self._launch_gemv(rows, groups, tile, output[0])

    def _launch_gemv(
        self, rows: Activations, groups: ExpertGroups | None, tile: VectorTile, output: Tensor
    ) -> None:
        x_scales, x_group = None, 1
        if isinstance(rows, Fp8Activations) and rows.format == self.input_format:
            x, x_scales, x_group = rows.values, rows.scales.contiguous(), rows.format.group
        else:
            x = plain(rows).to(self.target.dtype)
        run = self.shape.run // (2 if self._kind >= kernel.FP4.value else 1)
        launch(
            gemv, (triton.cdiv(self.outputs, tile.block_n), len(output)), self.target,
            x, x_scales, x.stride(0), len(output) // max(len(x), 1), groups and groups.experts, self._weight,
            self._up, output, self.limit, self.outputs, self.inputs, self._kind, self._block, self._strides,
            tile.block_n, tile.runs, run, self.input_groups, x_group, num_warps=tile.warps,
        )  # fmt: skip

    def _launch_gemm(
        self, inputs: Activations, groups: ExpertGroups | None, tile: Tile, output: tuple[Tensor, ...],
        constants: dict[str, int], reduces: bool,
    ) -> None:  # fmt: skip
        x, x_scales = self._inputs(inputs)
        tokens, rows = (len(groups.experts), groups.experts.numel()) if groups else (len(x), len(x))
        # Each expert may end in a partial tile.
        row_tiles = (
            min(rows, rows // tile.block_m + self.experts) if groups else triton.cdiv(rows, tile.block_m)
        )
        tiles, split_k = row_tiles * triton.cdiv(self.outputs, tile.block_n), None
        if reduces:
            size = tiles * tile.splits * (1 + self.gated) * tile.block_m * tile.block_n
            split_k = torch.empty(size, device=x.device), self._counters
        launch(
            kernel.gemm, (tiles, tile.splits), self.target,
            x, x_scales, x.stride(0), tokens, rows // max(len(x), 1),
            groups and (groups.counts, groups.members), self._weight, self._up, output, split_k, self._gain,
            self.limit, self.outputs, self.inputs, self.experts, self._kind, self._block, self._strides,
            tile.block_m, tile.block_n, self.shape.block_k, tile.stages,
            WEIGHTS_FIRST=tile.weights_first or self._kind == kernel.FP4.value, SPLITS=tile.splits,
            INPUT_GROUPS=self.input_groups, **constants,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _split_nibbles(weight: Fp4Weight) -> Tensors:
    """Pad the inputs to whole steps, and put each step's first half in the low nibbles."""
    missing = -weight.shape[-1] % FP4_BLOCK_K
    first, second = pad(weight.packed, (0, missing // 2)).unflatten(-1, (-1, 2, FP4_BLOCK_K // 4)).unbind(-2)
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
        return (
            "needs inputs in multiples of 128" if weight.shape[-1] % FP4_BLOCK_K else triton_refusal(target)
        )

    def _lay_out(self, weight: Weight) -> Tensors:
        assert isinstance(weight, Fp4Weight)
        return weight.packed.contiguous(), weight.scales.contiguous(), weight.row_scales.contiguous()

    def _inputs(self, rows: Activations) -> tuple[Tensor, Tensor | None]:
        return quantize_fp4(plain(rows), self._gain, self.target)

    def _matrix_tile(self, load: GemmLoad) -> Tile:
        """The scaled instruction takes exactly 128 rows."""
        return Tile(128, 128, 8, 3)

    def candidate_tiles(self, load: GemmLoad) -> list[TritonTile]:
        return [Tile(128, 128, 8, stages) for stages in (2, 3, 4)]


class TritonLinear(GemmLinear):
    name = "triton"
    gemm_class: ClassVar[type[TritonGemm]] = TritonGemm
    gemm: TritonGemm

    def __call__(self, rows: Activations) -> Tensor:
        return self.gemm.in_float32(rows) if self.output_dtype == torch.float32 else super().__call__(rows)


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
