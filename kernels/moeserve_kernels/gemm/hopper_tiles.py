"""Which Hopper product runs at which size, and how it is cut."""

import math
from dataclasses import dataclass, replace

from moeserve_kernels.gemm.product import Load
from moeserve_kernels.target import Target

# What a thread of the thin product may spend on weights in flight, with 24 or 16 warps on a multiprocessor.
FEW_REGISTERS, MANY_REGISTERS = 40, 72
# Up to this many values, a product takes little longer than its launch, and L2 holds them all.
SMALL_WEIGHT = 2**24


@dataclass(frozen=True)
class ThinTile:
    slices: int  # of 16 outputs; the block's warps split the inputs among themselves within each
    in_flight: int  # blocks of weights that a warp has asked for
    resident: int  # blocks on a multiprocessor
    warps: int
    sorted: bool = False  # picks of one expert share their blocks, which must first search for them


@dataclass(frozen=True)
class WideTile:
    height: int  # tokens
    width: int  # outputs of each side
    sides: int  # gate and up, or neighbouring runs of outputs
    resident: int = 1
    by_warp: bool = False  # FP4 only: each warp multiplies on its own, which suits short tiles
    staged: int = 0


@dataclass(frozen=True)
class SplitTile:
    height: int  # tokens
    splits: int  # blocks that share the inputs of 128 outputs
    resident: int = 2
    by_warp: bool = False


@dataclass(frozen=True)
class HopperShape:
    outputs: int
    inputs: int
    experts: int  # 0 for a dense product
    fp4: bool
    gated: bool

    @property
    def blocks(self) -> int:
        return self.inputs // 128

    @property
    def values(self) -> int:
        return self.outputs * self.inputs * (1 + self.gated)


HopperTile = ThinTile | WideTile | SplitTile


def candidate_tiles(shape: HopperShape, tokens: int) -> list[HopperTile]:
    tiles: list[HopperTile] = list(_wide_tiles(shape))
    tiles += [replace(tile, resident=2) for tile in _wide_tiles(shape) if _fits_twice(shape, tile)]
    tiles += [
        replace(t, by_warp=True) for t in tiles if isinstance(t, WideTile) and shape.fp4 and t.height <= 32
    ]
    if shape.fp4:
        tiles += [WideTile(16, 128, n, 3, by_warp=True) for n in ((2,) if shape.gated else (2, 1))]
    if tokens <= (128 if shape.experts else 32):
        thin = [
            _thin(shape, slices, warps, registers)
            for slices, warps in ((1, 4), (2, 4), (4, 4), (1, 8), (2, 8), (4, 8), (8, 8), (1, 16))
            for registers in (FEW_REGISTERS, MANY_REGISTERS)
            if shape.blocks % (warps // slices) == 0
        ]
        tiles += thin * (tokens <= 8 or not shape.experts)
        tiles += [replace(tile, sorted=True) for tile in thin if shape.experts and tokens >= 2]
    return list(dict.fromkeys(tiles))


def choose_tile(shape: HopperShape, load: Load, target: Target) -> HopperTile:
    tokens, rows = load
    if _is_thin(shape, tokens, rows, target):
        thin = _thin_tile(shape, rows if shape.experts else -(-tokens // 8), target)
        # Unsorted, an expert is read once for each pick, which only pays while few picks share one.
        return replace(thin, sorted=rows > max(shape.experts / 4, 8)) if shape.experts else thin
    if tile := _split_tile(shape, tokens, target):
        return tile
    groups = min(rows, shape.experts) or 1
    return (_wide_fp4_tile if shape.fp4 else _wide_fp8_tile)(shape, rows / groups, groups, target)


def _is_thin(shape: HopperShape, tokens: int, rows: float, target: Target) -> bool:
    if target.deterministic:
        return False  # it sums in another order, whereas all wide tiles agree to the bit
    if shape.experts:
        # Beyond this, there are enough wide tiles to keep every multiprocessor reading.
        return tokens <= 128 and rows <= max(shape.experts / (2 if shape.fp4 else 8), 8)
    # A long row of weights leaves each warp many steps to take in turn, whereas splits would share them.
    return shape.values <= SMALL_WEIGHT and tokens <= (8 if shape.blocks <= 16 else 4)


def _split_tile(shape: HopperShape, tokens: int, target: Target) -> SplitTile | None:
    """For a dense product whose tiles all fit on the card at once."""
    height = min(max(tokens, 16), 64)
    tiles, sums = -(-tokens // height) * -(-shape.outputs // 128), height * (1 + shape.gated)
    resident = 2 if sums <= (32 if shape.fp4 or shape.gated else 64) else 1
    if shape.experts or target.deterministic or tiles > target.multiprocessors * (2 if height < 64 else 1):
        return None
    blocks = target.multiprocessors * (resident if shape.values > 4 * SMALL_WEIGHT else 1)
    # A cluster must lie within one group of multiprocessors, and large ones leave some of each unused.
    most = min(8 if resident > 1 else 5, shape.blocks // 2)
    return SplitTile(height, max(min(blocks // tiles, most), 1), resident, shape.fp4 and height == 16)


def _thin_tile(shape: HopperShape, columns: float, target: Target) -> ThinTile:
    """Small blocks where there are plenty to fill the card; else more warps, which split the inputs finer."""
    plenty = columns * shape.outputs / 16 > 3 * target.multiprocessors
    splits = math.gcd(shape.blocks, 4 if plenty else 8)
    warps = 4 if plenty and splits == 4 else 8
    lone = columns * shape.outputs * splits / (16 * warps) <= target.multiprocessors
    return _thin(
        shape, warps // splits, warps, MANY_REGISTERS if lone or (shape.fp4 and warps == 4) else FEW_REGISTERS
    )


def _thin(shape: HopperShape, slices: int, warps: int, registers: int) -> ThinTile:
    each = (9 if shape.fp4 else 17) * (1 + shape.gated)
    in_flight = min(shape.blocks * slices // warps, registers // each)
    return ThinTile(slices, in_flight, (24 if in_flight * each <= FEW_REGISTERS else 16) // warps, warps)


def _wide_tiles(shape: HopperShape) -> list[WideTile]:
    """Largest first."""
    if shape.fp4:
        return [
            WideTile(height, 128, n)
            for height in (128, 64, 32, 16)
            for n in ((2,) if shape.gated else (2, 1))
        ]
    widths = ((128, 2), (64, 2), (32, 2)) if shape.gated else ((128, 2), (128, 1), (64, 1), (32, 1))
    return [WideTile(128, width, sides) for width, sides in widths]


def _fits_twice(shape: HopperShape, tile: WideTile) -> bool:
    """Whether its sums leave registers for a second block, which can start while the first still runs."""
    return tile.sides * tile.height <= 32 if shape.fp4 else tile.sides * tile.width <= 64


def _wide_fp8_tile(shape: HopperShape, tokens: float, groups: float, target: Target) -> WideTile:
    def cost(tile: WideTile) -> float:
        """In nanoseconds: each step has a fixed latency, then tensor-core time."""
        step = 200 + tile.sides * tile.width * (2 if tokens <= 64 else 3)
        return _waves(shape, tile, tokens, groups, target) * step

    return _wide_tiles(shape)[0] if shape.experts else min(_wide_tiles(shape), key=cost)


def _wide_fp4_tile(shape: HopperShape, tokens: float, groups: float, target: Target) -> WideTile:
    def cost(tile: WideTile) -> float:
        return (
            _waves(shape, tile, tokens, groups, target)
            * tile.sides
            * max(400 + 4 * tile.height, 8 * tile.height)
        )

    if shape.experts:
        # Room for experts that are busier than the mean, since each further tile widens the weights again.
        height = next((height for height in (16, 32, 64) if 1.4 * tokens <= height), 128)
        best = WideTile(height, 128, 2, resident=2 if height == 16 else 1)
    else:
        best = min(_wide_tiles(shape), key=cost)
    return replace(best, by_warp=best.height == 16 and not target.deterministic)


def _waves(shape: HopperShape, tile: WideTile, tokens: float, groups: float, target: Target) -> float:
    outputs = tile.width if shape.gated else tile.width * tile.sides
    tiles = groups * -(-tokens // tile.height) * -(-shape.outputs // outputs)
    return -(-tiles // target.multiprocessors)
