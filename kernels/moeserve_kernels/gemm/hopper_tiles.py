"""Which Hopper product runs at which size, and how it is cut."""

from dataclasses import dataclass

from moeserve_kernels.target import Target

THIN_WARPS = 8


@dataclass(frozen=True)
class ThinTile:
    slices: int  # of 16 outputs; the block's warps split the inputs among themselves within each
    in_flight: int  # blocks of weights that a warp has asked for
    resident: int  # blocks on a multiprocessor
    warps: int = THIN_WARPS


@dataclass(frozen=True)
class WideTile:
    height: int  # tokens
    width: int  # outputs of each side
    sides: int  # gate and up, or neighbouring runs of outputs
    resident: int = 1


@dataclass(frozen=True)
class HopperShape:
    outputs: int
    inputs: int
    experts: int  # 0 for a dense product
    fp4: bool
    gated: bool


def choose_tile(shape: HopperShape, tokens: int, rows: float, target: Target) -> ThinTile | WideTile:
    """`rows` is the number of output rows: tokens, or their picks that some expert takes."""
    if is_thin(shape, tokens, rows, target):
        return _thin_tile(shape, rows if shape.experts else -(-tokens // 8), target)
    groups = min(rows, shape.experts) or 1
    return (_wide_fp4_tile if shape.fp4 else _wide_fp8_tile)(shape, rows / groups, groups, target)


def is_thin(shape: HopperShape, tokens: int, rows: float, target: Target) -> bool:
    if target.deterministic:
        return False  # it sums in another order, whereas all wide tiles agree to the bit
    if shape.experts:
        # The thin product reads an expert once for each pick, which only pays while few picks share one.
        return tokens <= 16 and rows <= max(shape.experts / (2 if shape.fp4 else 4), 8)
    return tokens <= (16 if shape.fp4 else 8)


def _thin_tile(shape: HopperShape, columns: float, target: Target) -> ThinTile:
    blocks, slices = shape.inputs // 128, 1
    # Split the inputs among the warps only as far as they divide and the card needs it.
    while slices < THIN_WARPS and (
        blocks % (THIN_WARPS // slices)
        or columns * shape.outputs / (32 * slices) >= 4 * target.multiprocessors
    ):
        slices *= 2
    registers_each = (9 if shape.fp4 else 17) * (1 + shape.gated)
    in_flight = min(-(-blocks * slices // THIN_WARPS), 72 // registers_each)
    return ThinTile(slices, in_flight, 3 if in_flight * registers_each <= 40 else 2)


def _wide_fp8_tile(shape: HopperShape, tokens: float, groups: float, target: Target) -> WideTile:
    def cost(tile: WideTile) -> float:
        """In cycles: each step has a fixed latency, then tensor-core time for each warpgroup with rows."""
        step = tile.sides * (130 + tile.width * (2 if tokens <= 64 else 3))
        return _waves(shape, tile, tokens, groups, target) * step

    widths = ((128, 2), (64, 2), (32, 2)) if shape.gated else ((128, 2), (128, 1), (64, 1), (32, 1))
    tiles = [WideTile(128, width, sides) for width, sides in widths]
    return tiles[0] if shape.experts else min(tiles, key=cost)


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
        return WideTile(height, 128, 2, resident=2 if height == 16 else 1)
    sides = (2,) if shape.gated else (2, 1)
    return min((WideTile(height, 128, n) for height in (128, 64, 32, 16) for n in sides), key=cost)


def _waves(shape: HopperShape, tile: WideTile, tokens: float, groups: float, target: Target) -> float:
    outputs = tile.width if shape.gated else tile.width * tile.sides
    tiles = groups * -(-tokens // tile.height) * -(-shape.outputs // outputs)
    return -(-tiles // target.multiprocessors)
