"""Launches the CUDA GEMMs for FP8 and FP4 weights on Hopper."""

from functools import cache, partial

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
from moeserve_kernels.ops.gemm.hopper_layout import BLOCK, lay_out
from moeserve_kernels.ops.gemm.hopper_tiles import (
    GemvTile,
    HopperShape,
    HopperTile,
    PersistentTile,
    SplitKTile,
    candidate_tiles,
    choose_tile,
)
from moeserve_kernels.ops.gemm.reference import LinearSpec
from moeserve_kernels.runtime.cuda.launch import SHARED_GRAIN, CudaKernel, hopper_refusal, shared_bytes_each

WIDE_THREADS = 384
SHORT_PRODUCT = 2**24  # multiplications
# Up to as many tokens as a warp has lanes, each block of a wide product sorts their picks for itself.
LANES = 32


class HopperGemm(Gemm[HopperTile]):
    name = "hopper"
    group_multiple = 2 * BLOCK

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
        blocks = lay_out(weight)
        self._weights = (*blocks, *(lay_out(up) if up else blocks))
        grouped, fp4 = len(weight.shape) == 3, isinstance(weight, Fp4Weight)
        self.shape = HopperShape(self.outputs, self.inputs, self.experts * grouped, fp4, self.gated)
        self._constants = (
            ("N", self.outputs),
            ("K", self.inputs),
            ("EXPERTS", self.experts),
            ("ROUTED", grouped),
            ("INPUT_GROUPS", input_groups),
            ("FP4", fp4),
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
        # The thin product can quantise rows as it reads them, which saves a launch but slows a long product.
        short = isinstance(tile, GemvTile) and load.rows * self.outputs * self.inputs <= SHORT_PRODUCT
        wanted = None if short and not isinstance(rows, Fp8Activations) else self.input_format
        rows = to_format(rows, wanted, self.target)
        x, x_scales = (
            (rows.values, rows.scales.contiguous()) if isinstance(rows, Fp8Activations) else (rows, None)
        )
        if x.data_ptr() % 16 or x.stride(0) * x.itemsize % 16:
            x = x.clone()

        whole_groups = isinstance(tile, SplitKTile) or (
            isinstance(tile, PersistentTile)
            and tile.block_n == BLOCK
            and not self.shape.fp4
            and (self.gated or not tile.is_transposed(False))
        )
        fuses = whole_groups and feeds and feeds.group == BLOCK and self.outputs % BLOCK == 0
        output = self._buffer(tokens, groups, feeds if fuses else None)
        variant = (
            ("FP8_INPUT", x_scales is not None),
            ("TOP_K", groups.experts.shape[1] if groups else 1),
            ("OWN_SORT", isinstance(tile, PersistentTile) and groups is not None and load.tokens <= LANES),
        )
        kernel = _kernel(self._constants + variant, tile, output.format, self.target.shared_memory)
        kernel(
            self._grid(tile, output_rows), x, x_scales, x.stride(0) * x.itemsize, tokens,
            *((groups.experts, groups.counts, groups.members) if groups else (None, None, None)),
            *self._weights, output.tensors[0], output.scales,
        )  # fmt: skip
        return output.rows

    def _grid(self, tile: HopperTile, rows: int) -> tuple[int, int]:
        if isinstance(tile, PersistentTile):
            return self.target.num_sms * tile.ctas_per_sm, min(rows, 1)
        panels = -(-self.outputs // BLOCK)
        if isinstance(tile, SplitKTile):
            return -(-rows // tile.block_m) * panels * tile.splits, 1
        return panels * BLOCK // 16 // tile.slices, rows


@cache
def _kernel(
    constants: tuple[tuple[str, float], ...], tile: HopperTile, output: Fp8Format | None, shared_memory: int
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
    ringed = partial(
        CudaKernel,
        **common,
        BLOCK_M=tile.block_m,
        BY_WARP=tile.by_warp,
        FP8_OUTPUT=output is not None,
        OUTPUT_POWER_OF_TWO=bool(output and output.power_of_two),
        THREADS=WIDE_THREADS,
    )
    room = shared_bytes_each(shared_memory, tile.ctas_per_sm)
    if isinstance(tile, SplitKTile):
        cut = {"BLOCK_N": BLOCK, "SIDES": 2 if common["GATED"] else 1, "SPLITS": tile.splits, "STAGED": False}
        # A little under its share, so that with half it fits beside a lone block of the decode attention.
        return ringed("ops/gemm/split_k.cu", **cut, SHARED_BYTES=room - SHARED_GRAIN)
    cut = {"BLOCK_N": tile.block_n, "SIDES": tile.sides, "SPLITS": 1, "SHARED_BYTES": room}
    if tile.is_transposed(bool(common["FP4"])):
        return ringed("ops/gemm/swap_ab.cu", **cut, STAGED=output is not None)
    return ringed("ops/gemm/persistent_fp8.cu", **cut, STAGED=tile.staged and output is None)


class HopperLinear(GemmLinear):
    name = "hopper"
    gemm_class = HopperGemm

    @classmethod
    def refusal(cls, spec: LinearSpec, target: Target) -> str | None:
        return super().refusal(spec, target) or ("writes only bfloat16" if spec.float32_output else None)


class HopperGroupedLinear(GemmGroupedLinear):
    name = "hopper"
    gemm_class = HopperGemm


class HopperMlp(GemmMlp):
    name = "hopper"
    gemm_class = HopperGemm
