"""Launches the CUDA GEMMs for FP8 and FP4 weights on Hopper."""

from functools import cache

import torch
from torch import Tensor

from moeserve_kernels.core.target import Target
from moeserve_kernels.formats.activations import Activations, Fp8Activations, Fp8Format
from moeserve_kernels.formats.triton_quantize import to_format
from moeserve_kernels.formats.weights import DenseWeight, Fp4Weight, Fp8Weight, Weight
from moeserve_kernels.ops.gemm.base import (
    ExpertGroups,
    Gemm,
    GemmGroupedLinear,
    GemmLinear,
    GemmLoad,
    GemmMlp,
    load_of,
)
from moeserve_kernels.ops.gemm.gemv_dense import DenseGemv
from moeserve_kernels.ops.gemm.hopper_bf16 import aligned
from moeserve_kernels.ops.gemm.hopper_layout import BLOCK, lay_out
from moeserve_kernels.ops.gemm.hopper_tiles import (
    MULTIPLYING_WARPS,
    TALL,
    CombineTile,
    GemvTile,
    HopperShape,
    HopperTile,
    PersistentTile,
    SplitKTile,
    candidate_tiles,
    choose_tile,
)
from moeserve_kernels.ops.gemm.reference import LinearSpec
from moeserve_kernels.ops.residual.norm import PendingNorm
from moeserve_kernels.runtime.cuda.launch import Argument, CudaKernel, hopper_refusal, shared_bytes_each
from moeserve_kernels.runtime.cuda.tensor_map import TensorMap

SHORT_GEMV = 2**24  # multiplications
# Up to as many tokens as a warp has lanes, each CTA of a persistent GEMM sorts their top-k ids for itself.
LANES = 32


class HopperGemm(Gemm[HopperTile]):
    name = "hopper"
    group_multiple = 2 * BLOCK
    float32_output = False  # for a plain dense GEMM only

    def __init__(
        self,
        weight: Weight,
        target: Target,
        up: Weight | None = None,
        limit: float | None = None,
        input_groups: int = 1,
    ) -> None:
        super().__init__(weight, target, up, limit, input_groups)
        assert not isinstance(weight, DenseWeight) and not isinstance(up, DenseWeight)
        routed, fp4 = len(weight.shape) == 3, isinstance(weight, Fp4Weight)
        w4a8 = fp4 and self.input_format is not None
        blocks = lay_out(weight, w4a8)
        self.weights = (*blocks, *(lay_out(up, w4a8) if up else blocks))
        self.shape = HopperShape(self.outputs, self.inputs, self.experts * routed, fp4, self.gated, w4a8)
        self._slices = -(-self.outputs // BLOCK) * BLOCK // 16  # the GEMVs cover whole panels
        self._down_weights: Tensor | None = None
        # Stream-K's flags. Each launch leaves them lowered, so two may not run at once.
        self._handed_over = blocks.blocks.new_zeros(2 * target.num_sms, MULTIPLYING_WARPS, dtype=torch.int32)
        self.constants = (
            ("N", self.outputs),
            ("K", self.inputs),
            ("EXPERTS", self.experts),
            ("ROUTED", routed),
            ("INPUT_GROUPS", input_groups),
            ("BF16", False),
            ("FLOAT_OUTPUT", False),
            ("FP4", fp4),
            ("W4A8", w4a8),
            ("GATED", self.gated),
            ("LIMIT", float(limit or 0)),
            ("ROW_SCALED", blocks.row_scales is not None),
            ("POWER_OF_TWO", bool(self.input_format and self.input_format.power_of_two)),
        )

    @classmethod
    def refusal(cls, weight: Weight, target: Target) -> str | None:
        if reason := hopper_refusal(target):
            return reason
        *_, outputs, inputs = weight.shape
        if isinstance(weight, DenseWeight):
            return "needs quantised weights"
        if inputs % BLOCK or outputs % 8:
            return "needs inputs in multiples of 128 and outputs in multiples of 8"
        if isinstance(weight, Fp8Weight):
            if weight.block != (BLOCK, BLOCK) and weight.block[1] < inputs:
                return "needs FP8 scales by row or in blocks of 128x128"
            if not target.quantize_activations:
                return "needs FP8 activations"
        return None

    def stored(self) -> list[Tensor]:
        return [part for part in self.weights if part is not None]

    def default_tile(self, load: GemmLoad) -> HopperTile:
        return choose_tile(self.shape, load, self.target)

    def candidate_tiles(self, load: GemmLoad) -> list[HopperTile]:
        return candidate_tiles(self.shape, load.tokens) if self.shape.experts else []

    def needs_members(self, groups: ExpertGroups) -> bool:
        load = load_of(0, groups)
        return isinstance(self.tile(load), PersistentTile) and load.tokens > LANES

    def __call__(
        self, rows: Activations, groups: ExpertGroups | None = None, feeds: Fp8Format | None = None
    ) -> Activations:
        count = (rows.values if isinstance(rows, Fp8Activations) else rows).shape[0]
        tokens, output_rows = (groups.experts.shape[0], groups.experts.numel()) if groups else (count, count)
        load = load_of(count, groups)
        tile = self.tile(load)
        # The GEMV can quantise rows as it reads them, which saves a launch but slows a long GEMV.
        short = isinstance(tile, GemvTile) and load.rows * self.outputs * self.inputs <= SHORT_GEMV
        wanted = None if short and not isinstance(rows, Fp8Activations) else self.input_format
        x, x_scales = self.input_tensors(rows, wanted)
        fuses = self._quantizes_output(tile) and feeds and feeds.group == BLOCK and self.outputs % BLOCK == 0
        output = self._buffer(tokens, groups, feeds if fuses else None)
        result = output.tensors[0]
        if self.float32_output:
            result = torch.empty_like(result, dtype=torch.float32)
        variant = (
            ("FLOAT_OUTPUT", self.float32_output),
            ("FP8_INPUT", x_scales is not None),
            ("TOP_K", groups.experts.shape[1] if groups else 1),
            ("OWN_SORT", isinstance(tile, PersistentTile) and groups is not None and load.tokens <= LANES),
        )
        kernel = _kernel(
            self.constants + variant, tile, output.format, self.target.shared_memory, self.target.num_sms
        )
        kernel(
            self._grid(tile, output_rows), x, x_scales, x.stride(0) * x.itemsize, tokens,
            *((groups.experts, groups.counts, groups.members) if groups else (None, None, None)),
            *self.weights, result, output.scales, *self._extras(tile, x),
        )  # fmt: skip
        return result if self.float32_output else output.rows

    def combined(
        self,
        rows: Activations,
        groups: ExpertGroups,
        weights: Tensor,
        tile: CombineTile,
    ) -> Tensor:
        """Each token's sum of its rows' results times `weights`."""
        tokens, top_k = groups.experts.shape
        x, x_scales = self.input_tensors(
            rows, self.input_format if isinstance(rows, Fp8Activations) else None
        )
        output = torch.empty(tokens, self.outputs, dtype=self.target.dtype, device=x.device)
        _combine_kernel((*self.constants, ("FP8_INPUT", x_scales is not None)), top_k, tile)(
            (self._slices // tile.slices, tokens), x, x_scales, x.stride(0) * x.itemsize, tokens,
            groups.experts, None, None, *self.weights, output, None, weights,
        )  # fmt: skip
        return output

    def input_tensors(self, rows: Activations, format: Fp8Format | None) -> tuple[Tensor, Tensor | None]:
        """The values and, with a `format`, their scales."""
        rows = to_format(rows, format, self.target)
        if isinstance(rows, Fp8Activations):
            return aligned(rows.values), rows.scales.contiguous()
        return aligned(rows), None

    def has_format_of(self, other: "HopperGemm") -> bool:
        """Whether one kernel can multiply by the weights of both."""
        ours, theirs = dict(self.constants), dict(other.constants)
        return all(ours[name] == theirs[name] for name in ("FP4", "W4A8", "ROW_SCALED", "POWER_OF_TWO"))

    def precedes(self, down: "HopperGemm") -> None:
        """Lets the experts' gate and up prefetch the weights of `down`."""
        blocks, own = down.stored()[0], self.stored()[0]
        self._down_weights = blocks if blocks.nbytes == own.nbytes else None

    def _extras(self, tile: HopperTile, x: Tensor) -> tuple[Argument, ...]:
        """The further parameters of the persistent kernels."""
        if not isinstance(tile, PersistentTile):
            return ()
        swaps, outputs = tile.swaps_operands(self.shape.fp4), tile.block_n * tile.sides
        ctas, sums = self.target.num_sms * tile.ctas_per_sm, (tile.block_m if swaps else TALL) * outputs
        partial_sums = self._handed_over.new_empty(ctas, sums, dtype=torch.float32)
        extras = partial_sums, self._handed_over, self._down_weights
        if swaps:
            return extras
        return *extras, TensorMap(x) if outputs == 2 * BLOCK and not self.shape.experts else None

    def _quantizes_output(self, tile: HopperTile) -> bool:
        """Whether a CTA holds whole scale groups of a token's outputs."""
        if isinstance(tile, PersistentTile):
            return self.gated if tile.swaps_operands(self.shape.fp4) else tile.block_n == BLOCK
        return isinstance(tile, SplitKTile)

    def _grid(self, tile: HopperTile, rows: int) -> tuple[int, int]:
        if isinstance(tile, PersistentTile):
            return self.target.num_sms * tile.ctas_per_sm, min(rows, 1)
        panels = -(-self.outputs // BLOCK)
        if isinstance(tile, SplitKTile):
            return -(-rows // tile.block_m) * panels * tile.splits, 1
        return self._slices // tile.slices, rows


@cache
def _kernel(
    constants: tuple[tuple[str, float], ...],
    tile: HopperTile,
    output: Fp8Format | None,
    shared_memory: int,
    num_sms: int,
) -> CudaKernel:
    """Layers of one shape share their kernels."""
    common = dict(constants, CTAS_PER_SM=tile.ctas_per_sm)
    if isinstance(tile, GemvTile):
        return CudaKernel(
            "ops/gemm/gemv.cu",
            **common,
            SLICES=tile.slices,
            IN_FLIGHT=tile.in_flight,
            SORTED=tile.sorted,
            THREADS=32 * tile.warps,
            SHARED_BYTES=1024 * tile.warps + 32,
        )
    common |= {"FP8_OUTPUT": output is not None, "OUTPUT_POWER_OF_TWO": bool(output and output.power_of_two)}
    if isinstance(tile, SplitKTile):
        return CudaKernel(
            "ops/gemm/split_k.cu", **common | tile.constants(bool(common["GATED"]), shared_memory)
        )
    swaps = tile.swaps_operands(bool(common["FP4"]))
    bulk_stores = tile.staged and not (output or common["FLOAT_OUTPUT"])
    return CudaKernel(
        "ops/gemm/swap_ab.cu" if swaps else "ops/gemm/persistent_fp8.cu",
        **common,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        SIDES=tile.sides,
        PERSISTENT=True,
        CTAS=num_sms * tile.ctas_per_sm,
        SPLITS=1,
        BY_WARP=tile.by_warp,
        SWAP_AB=swaps,
        STAGED=output is not None if swaps else bulk_stores or tile.block_m < TALL,
        THREADS=tile.threads,
        SHARED_BYTES=shared_bytes_each(shared_memory, tile.ctas_per_sm),
    )


@cache
def _combine_kernel(constants: tuple[tuple[str, float], ...], top_k: int, tile: CombineTile) -> CudaKernel:
    warps = tile.slices * top_k * tile.k_warps
    return CudaKernel(
        "ops/gemm/gemv_combine.cu",
        **dict(constants),
        TOP_K=top_k,
        SLICES=tile.slices,
        K_WARPS=tile.k_warps,
        IN_FLIGHT=tile.in_flight,
        CTAS_PER_SM=tile.ctas_per_sm,
        THREADS=32 * warps,
        SHARED_BYTES=64 * warps,
    )


class HopperLinear(GemmLinear):
    name = "hopper"
    gemm_class = HopperGemm
    gemm: HopperGemm

    def __init__(self, spec: LinearSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.gemm.float32_output = spec.float32_output
        self.gemv = DenseGemv(spec, self.gemm.weights[:3], dict(self.gemm.constants), target)
        self.fused_norm_tokens = self.gemv.most_normed_tokens

    def __call__(self, rows: Activations) -> Tensor:
        if not 0 < len(rows.values if isinstance(rows, Fp8Activations) else rows) <= self.gemv.most_tokens:
            return super().__call__(rows)
        return self.gemv(to_format(rows, self.input_format, self.target))

    def after_norm(self, pending: PendingNorm) -> Tensor:
        fused = len(pending.update) <= self.fused_norm_tokens
        return self.gemv.after_norm(pending) if fused else super().after_norm(pending)


class HopperGroupedLinear(GemmGroupedLinear):
    name = "hopper"
    gemm_class = HopperGemm


class HopperMlp(GemmMlp):
    name = "hopper"
    gemm_class = HopperGemm
