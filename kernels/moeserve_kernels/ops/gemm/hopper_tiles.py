"""Which Hopper GEMM runs at which size, and with which tile."""

import math
import statistics
from dataclasses import dataclass, replace

from moeserve_kernels.core.target import Target
from moeserve_kernels.ops.gemm.base import GemmLoad
from moeserve_kernels.runtime.cuda.launch import SHARED_GRAIN, shared_bytes_each
from moeserve_kernels.tuning.schema import stored_as

MULTIPLYING_WARPS = 8
RING_THREADS = 32 * MULTIPLYING_WARPS + 128  # the last warpgroup is the producer
# What a thread of the GEMV may spend on weights in flight, with 24 or 16 warps on an SM.
FEW_REGISTERS, MANY_REGISTERS = 40, 72
# With this many blocks of inputs and few tiles, split-K is quicker with one deep ring than with two.
LONG_ROWS = 48
# The tokens of a tile that has them as the multiply's first operand: 64 for each warpgroup.
TALL = 128
SHORT_FP8 = (16, 32, 64)  # the lesser block_ms that FP8 experts gain by
STREAM_K_STEPS = 7  # about what stream-K costs a dense GEMM, in K blocks


@dataclass(frozen=True)
class GemvTile:
    slices: int = stored_as("slices")  # of 16 outputs in a CTA; the warps of a slice split K
    in_flight: int = stored_as("in_flight")  # K blocks of weights that a warp loads ahead
    ctas_per_sm: int = stored_as("resident")
    warps: int = stored_as("warps")
    sorted: bool = stored_as("sorted", False)  # up to eight rows of one expert share a pass over its weights


@dataclass(frozen=True)
class PersistentTile:
    block_m: int = stored_as("height")  # tokens
    block_n: int = stored_as("width")  # outputs of each side
    sides: int = stored_as("sides")  # gate and up, or neighbouring runs of outputs
    ctas_per_sm: int = stored_as("resident", 1)
    by_warp: bool = stored_as("by_warp", False)  # BF16 inputs only: mma.sync in place of wgmma
    staged: bool = stored_as("staged", False)  # FP8 weights only: bulk stores, at the cost of a stage

    @property
    def threads(self) -> int:
        """A producer of one warp leaves the registers that two CTAs need for 32 tokens by two sides."""
        tight = self.ctas_per_sm == 2 and (self.block_m, self.sides) == (32, 2)
        return 32 * (MULTIPLYING_WARPS + 1) if tight else RING_THREADS

    def swaps_operands(self, fp4: bool) -> bool:
        """Whether the weights are the multiply's first operand, and the tokens its second."""
        return fp4 or self.block_m < TALL


class AlternatingTile(PersistentTile):
    """For dense FP8 weights, and 64 tokens: the warpgroups take alternate K blocks."""

    def swaps_operands(self, fp4: bool) -> bool:
        return False


@dataclass(frozen=True)
class SplitKTile:
    block_m: int  # tokens
    splits: int  # CTAs that split K for 128 outputs
    ctas_per_sm: int = 2
    by_warp: bool = False
    swapped: bool = True  # else the tokens are the first operand, which needs FP8 weights and 64 of them

    def constants(self, gated: bool, shared_memory: int) -> dict[str, int]:
        """For split_k.cuh."""
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": 128,
            "SIDES": 1 + gated,
            "PERSISTENT": False,
            "CTAS": self.splits,  # that share a list of tiles
            "SPLITS": self.splits,
            "CTAS_PER_SM": self.ctas_per_sm,
            "BY_WARP": self.by_warp,
            "SWAP_AB": self.swapped,
            "STAGED": False,
            "THREADS": RING_THREADS,
            # A little under its share, so that with half it fits beside a lone CTA of the decode attention.
            "SHARED_BYTES": shared_bytes_each(shared_memory, self.ctas_per_sm) - SHARED_GRAIN,
        }


@dataclass(frozen=True)
class CombineTile:
    """For the down GEMV that also sums a token's experts."""

    slices: int  # of 16 outputs in a CTA
    k_warps: int  # for each slice of each expert
    in_flight: int
    ctas_per_sm: int


@dataclass(frozen=True)
class HopperShape:
    outputs: int
    inputs: int
    experts: int  # 0 for a dense GEMM
    fp4: bool
    gated: bool
    w4a8: bool = False  # FP4 weights by FP8 inputs

    @property
    def bf16_inputs(self) -> bool:
        return self.fp4 and not self.w4a8

    @property
    def blocks(self) -> int:
        return self.inputs // 128


HopperTile = GemvTile | PersistentTile | SplitKTile


def candidate_tiles(shape: HopperShape, tokens: int) -> list[HopperTile]:
    """For experts."""
    persistent = _persistent_tiles(shape) + _swapped_tiles(shape, () if shape.fp4 else SHORT_FP8)
    persistent += [replace(tile, ctas_per_sm=2) for tile in persistent if _fits_twice(shape, tile)]
    if shape.bf16_inputs:
        persistent += [replace(tile, by_warp=True) for tile in persistent if tile.block_m <= 32]
    elif not shape.gated and not shape.fp4:
        persistent += [
            replace(tile, staged=True) for tile in persistent if (tile.block_m, tile.block_n) == (TALL, 128)
        ]
    gemvs = [
        _gemv(shape, slices, warps, registers)
        for slices, warps in ((1, 4), (2, 4), (4, 4), (1, 8), (2, 8), (4, 8), (8, 8), (1, 16))
        for registers in (FEW_REGISTERS, MANY_REGISTERS)
        if shape.blocks % (warps // slices) == 0
    ]
    shared = [replace(tile, sorted=True) for tile in gemvs if 2 <= tokens <= 128]
    return list(dict.fromkeys([*persistent, *gemvs * (tokens <= 8), *shared]))


def choose_tile(shape: HopperShape, load: GemmLoad, target: Target) -> HopperTile:
    tile = _sized_tile(shape, load, target)
    return tile if shape.experts or shape.fp4 or target.deterministic else _unswapped(tile, shape.gated)


def _unswapped(tile: HopperTile, gated: bool) -> HopperTile:
    """64 tokens by FP8 weights are faster as the first operand, unless that leaves many parts to add up."""
    if not gated and tile in (PersistentTile(64, 128, 1), SplitKTile(64, 1, 1)):
        return AlternatingTile(64, 128, 1)
    if isinstance(tile, SplitKTile) and tile.block_m == 64 and (gated or tile.splits == 2):
        return replace(tile, swapped=False)
    return tile


def _sized_tile(shape: HopperShape, load: GemmLoad, target: Target) -> HopperTile:
    tokens, rows = load
    # The other kernels sum in orders of their own, whereas all persistent tiles agree to the bit.
    if not target.deterministic:
        plain_fp8 = not (shape.experts or shape.fp4 or shape.gated)
        if plain_fp8 and tokens <= 32 and shape.outputs > 128 * target.num_sms:
            return PersistentTile(max(tokens, 16), 128, 1, ctas_per_sm=2)  # tiles enough without splitting K
        if not shape.experts and (split := _split_tile(shape, tokens, target)):
            return split
        if shape.experts and _suits_gemv(shape, load, target):
            # Unsorted, an expert is read once for each of its rows, which only pays while few rows share one.
            return replace(_gemv_tile(shape, rows, target), sorted=rows > max(shape.experts / 4, 8))
    groups = min(rows, shape.experts) or 1
    if shape.fp4:
        return _persistent_fp4_tile(shape, rows / groups, groups, target)
    return _persistent_fp8_tile(shape, rows / groups, target)


def combine_tile(shape: HopperShape, load: GemmLoad, top_k: int, target: Target) -> CombineTile | None:
    """None where the down GEMM and the weighted sum are faster apart."""
    small = top_k * shape.outputs * shape.inputs <= 2**24
    if target.deterministic or load.tokens > 1 or top_k > 16 or not small:
        return None
    lone = not shape.fp4 and shape.outputs <= 16 * target.num_sms
    k_warps = math.gcd(shape.blocks, 2) if lone else 1
    return CombineTile(1, k_warps, min(shape.blocks // k_warps, 3), 2 if top_k * k_warps <= 12 else 1)


def lone_splits(tiles: int, target: Target) -> int:
    """The largest clusters that run at once with one CTA on an SM.

    A cluster lies within one GPC, so those of more than two leave some SMs of each unused.
    """
    return max(min(target.num_sms // tiles, 2), target.num_sms * 7 // 8 // tiles)


def _split_tile(shape: HopperShape, tokens: int, target: Target) -> SplitKTile | None:
    """None if the bucket has tiles enough to fill the card."""
    block_m = min(max(tokens, 16), 64)
    tiles = -(-tokens // block_m) * -(-shape.outputs // 128)
    deep = block_m == 16 and shape.blocks >= LONG_ROWS and 6 * tiles <= target.num_sms
    # Short tiles leave room for a second CTA, of this kernel or of the next.
    ctas_per_sm = 2 if block_m * (1 + (shape.fp4 and shape.gated)) <= 32 and not deep else 1
    if tiles > ctas_per_sm * target.num_sms:
        return None
    if not shape.fp4 and 0.9 * target.num_sms <= 2 * tiles <= target.num_sms and shape.blocks >= 32:
        return SplitKTile(block_m, 2, 1)  # pairs that fill the card, each with the deepest ring
    if (
        not (shape.fp4 or shape.gated)
        and block_m <= 32
        and shape.blocks >= LONG_ROWS
        and 6 * tiles > target.num_sms
    ):
        # Long rows want a deep ring, or where its clusters do not fit, nearly two shallow ones on every SM.
        if (splits := lone_splits(tiles, target)) > 2:
            return SplitKTile(block_m, splits, 1)
        if 3 * tiles <= target.num_sms:
            return SplitKTile(block_m, 5, 2)
    ctas = target.num_sms * (ctas_per_sm if 3 * tiles > target.num_sms else 1)
    # A CTA gets at least two steps. A cluster may have eight, but heavy CTAs run best in fewer.
    most = 6 if deep else 5 if ctas_per_sm == 1 or shape.gated else 8
    splits = min(ctas // tiles, shape.blocks // 2, most)
    if ctas_per_sm == 1:
        splits = min(splits, lone_splits(tiles, target))
    # In two waves, halves take as long as whole tiles in one. The bucket's smaller sizes need only one.
    fewest_tiles = (tokens // 2 // block_m + 1) * -(-shape.outputs // 128)
    if block_m == 64 and 2 * fewest_tiles <= target.num_sms and shape.blocks >= 32:
        splits = max(splits, 2)
    return SplitKTile(block_m, max(splits, 1), ctas_per_sm, by_warp=shape.bf16_inputs and block_m == 16)


def _suits_gemv(shape: HopperShape, load: GemmLoad, target: Target) -> bool:
    """Whether there are too few persistent tiles to keep the memory busy."""
    if shape.w4a8:
        return load.tokens <= 8 and load.rows * shape.outputs * (1 + shape.gated) < 128 * target.num_sms
    if shape.fp4:
        return load.tokens <= 128 and load.rows <= max(shape.experts / 4, 8)
    return load.tokens == 1 and load.rows * shape.outputs * shape.inputs <= 2**25


def _gemv_tile(shape: HopperShape, rows: float, target: Target) -> GemvTile:
    """Small CTAs where there are plenty to fill the card; else more warps, which split the inputs finer."""
    plenty = rows * shape.outputs / 16 > 3 * target.num_sms
    splits = math.gcd(shape.blocks, 4 if plenty else 8)
    warps = 4 if plenty and splits == 4 else 8
    lone = rows * shape.outputs * splits / (16 * warps) <= target.num_sms
    return _gemv(
        shape,
        warps // splits,
        warps,
        MANY_REGISTERS if lone or ((shape.fp4 or shape.gated) and warps == 4) else FEW_REGISTERS,
    )


def _gemv(shape: HopperShape, slices: int, warps: int, registers: int) -> GemvTile:
    each = (9 if shape.fp4 else 17) * (1 + shape.gated)
    in_flight = min(shape.blocks * slices // warps, registers // each)
    return GemvTile(slices, in_flight, (24 if in_flight * each <= FEW_REGISTERS else 16) // warps, warps)


def _persistent_tiles(shape: HopperShape) -> list[PersistentTile]:
    """Largest first."""
    if shape.fp4:
        return _swapped_tiles(shape, (128, 64, 32, 16))
    widths = ((128, 2), (64, 2), (32, 2)) if shape.gated else ((128, 2), (128, 1), (64, 1), (32, 1))
    return [PersistentTile(TALL, block_n, sides) for block_n, sides in widths]


def _swapped_tiles(shape: HopperShape, block_ms: tuple[int, ...]) -> list[PersistentTile]:
    return [
        PersistentTile(block_m, 128, sides)
        for block_m in block_ms
        for sides in ((2,) if shape.gated else (2, 1))
    ]


def _fits_twice(shape: HopperShape, tile: PersistentTile) -> bool:
    """Whether its sums leave registers for a second CTA, which can start while the first still runs."""
    if not tile.swaps_operands(shape.fp4):
        return tile.sides * tile.block_n <= 64
    return tile.block_m * (1 if shape.w4a8 else tile.sides) <= 32


def _persistent_fp8_tile(shape: HopperShape, tokens: float, target: Target) -> PersistentTile:
    """`tokens` are those of a mean expert."""
    if shape.experts:
        # Room for experts that are far busier than the mean, since each further tile reads the weights again.
        block_m = next((block_m for block_m in SHORT_FP8 if 4 * tokens <= block_m), TALL)
        return PersistentTile(block_m, 128, 2, staged=tokens >= 256 and not shape.gated)

    def cost(tile: PersistentTile) -> float:
        """In nanoseconds: each step has a fixed latency, then tensor-core time."""
        outputs = tile.sides * tile.block_n
        step = 100 + 2.25 * outputs if tile.block_m < TALL else 200 + 2.4 * outputs
        return _steps(shape, tile, tokens, target) * step

    best = min(_persistent_tiles(shape) + _swapped_tiles(shape, SHORT_FP8[-1:]), key=cost)
    # Bulk stores take a stage from the ring, so they pay only where a CTA has many short tiles to store.
    many = best.sides == 2 or tokens >= 512
    short = shape.blocks <= (32 if tokens >= 4096 else 16)
    return replace(best, staged=best.block_m == TALL and many and short and not shape.gated)


def _persistent_fp4_tile(shape: HopperShape, tokens: float, groups: float, target: Target) -> PersistentTile:
    """`tokens` are those of a mean expert, of which `groups` have any."""

    def cost(tile: PersistentTile) -> float:
        return (
            _steps(shape, tile, tokens, target) * tile.sides * max(400 + 4 * tile.block_m, 8 * tile.block_m)
        )

    if not shape.experts:
        best = min(_persistent_tiles(shape), key=cost)
    elif shape.w4a8 and 8 < tokens <= 24:
        best = PersistentTile(32, 128, 2, ctas_per_sm=2)
    elif tokens > 8:
        # Each further tile of an expert widens its weights again, whereas spare height costs little.
        best = PersistentTile(64 if tokens <= 52 else 128, 128, 2)
    elif shape.bf16_inputs or groups * shape.outputs * (1 + shape.gated) > 256 * target.num_sms:
        best = PersistentTile(16, 128, 2, ctas_per_sm=2)
    else:
        best = PersistentTile(16, 128, 2) if shape.gated else PersistentTile(16, 128, 1, ctas_per_sm=2)
    return replace(best, by_warp=shape.bf16_inputs and best.block_m == 16 and not target.deterministic)


def _steps(shape: HopperShape, tile: PersistentTile, tokens: float, target: Target) -> float:
    """Of the busiest CTA of a dense GEMM, as stream_k.cuh deals them: the mean of two sizes in the bucket."""
    columns = -(-shape.outputs // (tile.block_n if shape.gated else tile.block_n * tile.sides))
    waves = (-(-size // tile.block_m) * columns / target.num_sms for size in (0.75 * tokens, tokens))
    return statistics.mean(
        min(math.ceil(n) * shape.blocks, max(n, 1) * shape.blocks + STREAM_K_STEPS) for n in waves
    )
